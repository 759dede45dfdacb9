import re

import pytest

from jido.config.options import make_settings
from jido.config.problems import make_tasks
from jido.errors import UsageError
from tests.support.rigs import ROOT


def tasks(**options):
    found = make_tasks(make_settings(options), 1)
    return [task.case_id("", "", "").removesuffix("///").replace(".v1", "") for task in found]


SHAPES = ["matmul/64x1024x32/fp32", "matmul/8x16x2048/fp32"]


@pytest.mark.parametrize(
    "text",
    [
        "m,k,n\n64,1024,32\n8,16,2048\n",
        "\ufeffM;K;N\r\n64;1.024;32\r\n;;\r\n8;16;2.048",
        "Shapes\n\nn\tnote\tk\tm\n32\ta, b\t1024\t64\n2048\t\t16\t8\n",
        'sep=,\nMy layers,,\n"m","k","n"\r64,"1,024",32.0\r8, 16, 2048,,\r',
        "Op,Shape\nMatMul,64 x 1024 x 32\nOp,Shape\n,8X16X2048\n",
        "layer,m,k,n\nup,64,1024,32\ndown,8,16,2048\nTotal,72,1040,2080\n",
        "Layers\n64x1024x32\n\n8x16x2048\n",
    ],
)
def test_shape_lists_as_spreadsheets_save_them(folder, text):
    (folder / "Shapes.CSV").write_bytes(text.encode())
    assert tasks(shape="Shapes.CSV", dtype="fp32") == SHAPES


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"64,64,64\n", "needs a header"),
        (b"m,k,n\n", "no shapes"),
        (b"m,k,n\n#1,2,3\n", "no shapes"),
        (b'm,k,n,note\n1,2,3,"up\n4,5,6,down\n', "Close its quote"),
        (b"m,k,n\n1,2,3\n4,,6\n", "line 3: matmul needs a value for k"),
        (b"m,k,n\n1,2.5,3\n", "line 2: k must be a whole number"),
        (b"m,k,n\n1,1,024,3\n", "more cells"),
        (b"m;k;n\n1;64.000;3\n", "could mean 64 or 64000"),
        (b"m,k,n,m\n1,2,3,4\n", "two columns"),
        ("m,k,n\n1,2,é\n".encode("latin-1"), "Save it as UTF-8"),
    ],
)
def test_unclear_shape_lists_name_the_cause(folder, content, words):
    (folder / "s.csv").write_bytes(content)
    with pytest.raises(UsageError, match=words):
        tasks(shape="s.csv")


def test_a_row_can_set_its_dtype_and_params(folder):
    (folder / "s.csv").write_text("b,h,s,d,Causal,KV heads\n1,4,8,2,TRUE,2\n1,4,8,2,FALSE,\n")
    assert tasks(shape="s.csv", dtype="fp32") == [
        "attention/1x4x8x2/causal=true/kv_heads=2/fp32",
        "attention/1x4x8x2/fp32",
    ]
    assert tasks(shape=ROOT / "examples/shapes.csv")[-1] == "matmul/64x768x3072/bf16"


def shapes(path):
    return [task.split("/")[1] for task in tasks(shape=path, dtype="fp32")]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("rows-dropped.csv", ["64x768x2304", "64x768x768", "8x8x8", "64x3072x768"]),
        ("hash-column.csv", ["64x768x2304", "64x768x768"]),
    ],
)
def test_a_label_does_not_hide_a_shape(name, expected, caplog):
    assert shapes(ROOT / "tests/data/shapes" / name) == expected
    assert not caplog.messages


@pytest.mark.parametrize(
    ("text", "named_lines"),
    [
        ("layer,m,k,n|Total,2,4,6|shape,4,8,11", []),
        ("layer,m,k,n|shape,2,4,6|mean,4,8,11", []),
        ("layer,shape|#1,2x4x6|# 2,4x8x11", []),
        ("m,k,n,note|2,4,6,sum|4,8,11,total", []),
        ("Shapes|#,m,k,n|#,2,4,6|2,4,8,11", []),
        ("# m,k,n|2,4,6|4,8,11", []),
        ("m,k,n|# n,k,m|2,4,6|# Then, the rest|4,8,11", []),
        ("```|m,k,n|2,4,6|4,8,11|```", []),
        ("layer,m,k,n,flops|a,2,4,6,96|b,4,8,11,704|Total,,,,800", []),
        ("layer,m,k,n|a,2,4,6|b,4,8,11|Sum:,6,12,17|Average,3,6,8.5|mean,3,6,9", [4, 5, 6]),
        ("layer,m,k,n|a,2,4,6|Subtotal,2,4,6|b,4,8,11|Subtotal,4,8,11|Total,6,12,17", [3, 5, 6]),
        ("m,k,n|2,4,6|4,8,11|Total,12,17", [4]),
        ("m,k,n|2,4,6|#9,9,9|4,8,11", [3]),
        ("layer,m,k,n|a,2,4,6|# old,9,9,9|#3,9,,9|b,4,8,11", [3, 4]),
        ("2x4x6|# 9x9x9|# A note, no more|4x8x11", [2]),
        ("9,9,9|m,k,n|2,4,6|4,8,11", [1]),
    ],
)
def test_a_row_that_could_be_a_shape_is_read_or_named(folder, caplog, text, named_lines):
    (folder / "s.csv").write_text(text.replace("|", "\n"))
    assert shapes("s.csv") == ["2x4x6", "4x8x11"]
    assert [
        int(line) for line in re.findall(r"line (\d+): passed over", caplog.text)
    ] == named_lines


def test_an_unlabelled_row_is_a_shape_even_if_it_adds_up(folder):
    (folder / "s.csv").write_text("m,k,n\n1,1,1\n2,2,2\n3,3,3\n")
    assert shapes("s.csv") == ["1x1x1", "2x2x2", "3x3x3"]
