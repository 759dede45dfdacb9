"""What users give a model, and how its answers are compared."""

import numpy as np
import pytest

from jido.backends.padding import Padding, buckets_for, cycle_of, trimmed
from jido.config import hub, values
from jido.errors import UsageError
from jido.harness.sampler import Sampler
from jido.models.inputs import dimension_sets, read_inputs
from jido.schema.model import ModelSettings
from jido.timing.blocks import Block
from jido.worker import feeds
from jido.worker.deviation import Deviation

TEXT = [
    {"name": name, "dtype": "int64", "shape": ["batch", "sequence_length"], "below": 100}
    for name in ("input_ids", "attention_mask")
]
IMAGE = [{"name": "pixel_values", "dtype": "float32", "shape": ["batch", 3, "height", "width"]}]


@pytest.mark.parametrize(
    "content",
    [
        b"one two\nthr\xc3\xa9e",
        b"\xef\xbb\xbfone two\r\n\r\nthr\xc3\xa9e\r\n",
        b" one two \rthr\xc3\xa9e\r",
    ],
)
def test_lines_read_alike_however_they_were_saved(folder, content):
    (folder / "T.TXT").write_bytes(content)
    assert read_inputs(["T.TXT"]).items == ["one two", "thr\xe9e"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        (
            "p.jsonl",
            '{"text": "who, me", "text_pair": "\\"a\\" b"}\r\n\r\n'
            '{"Text": "c", "text_pair": "d; e", "id": 1}',
        ),
        ("p.tsv", 'who, me\t"a" b\nc\td; e\n'),
        ("p.TSV", 'query\tpassage\r\nwho, me\t"""a"" b"\r\nc\td; e\r\n'),
        ("p.csv", '\ufeff"who, me","""a"" b"\nc,d; e\n,\n'),
        ("p.csv", 'My pairs;;\n;;\nID;Text Pair;Text\n1;"""a"" b";who, me\n2;"d; e";c'),
        ("p.csv", 'sep=;\n1;who, me;"""a"" b";0,5\n2;c;"d; e";1'),
    ],
)
def test_pairs_read_alike_however_they_were_saved(folder, name, content):
    (folder / name).write_bytes(content.encode())
    own = read_inputs([name])
    assert (own.items, own.pairs) == (["who, me", "c"], ['"a" b', "d; e"])


def test_texts_of_several_files_add_up_and_a_label_is_no_second_text(folder):
    (folder / "a.txt").write_text("one")
    (folder / "b.csv").write_text("text,label\ntwo,good")
    (folder / "c.jsonl").write_text('{"text": "three", "text_pair": null}')
    (folder / "d.csv").write_text('"four, five"\nsix')
    own = read_inputs(["a.txt", "b.csv", "c.jsonl", "d.csv"])
    assert (own.items, own.pairs) == (["one", "two", "three", "four, five", "six"], [])


@pytest.mark.parametrize("names", [("input_ids", "input_ids"), ("monday", "tuesday")])
def test_arrays_of_several_files_add_up(names):
    first, second = {names[0]: np.full((2, 3), 7)}, {names[1]: np.full((1, 3), 8)}
    assert feeds.fitted("m", TEXT, first, second)["input_ids"][:, 0].tolist() == [7, 7, 8]
    with pytest.raises(UsageError, match="samples of other shapes"):
        feeds.fitted("m", TEXT, first, {names[1]: np.full((1, 4), 8)})


def test_a_batch_is_padded_only_as_far_as_it_must_be():
    left = {"input_ids": np.array([[9, 9, 5], [9, 4, 5]])}
    own = trimmed({**left, "attention_mask": left["input_ids"] != 9}, [*left, "attention_mask"])
    padded = Padding({"input_ids": 9, "attention_mask": 0}, [1, 4, 8]).padded(own)
    assert padded["input_ids"].tolist() == [[9, 5, 9, 9], [4, 5, 9, 9]]
    assert (padded["attention_mask"] == (padded["input_ids"] != 9)).all()
    assert buckets_for([20] * 50 + [61] * 20 + [301], 301) == [24, 64, 301]


@pytest.mark.parametrize("seed", range(5))
def test_a_cycle_has_the_mean_and_the_tail_of_all_the_lengths(seed):
    lengths = np.random.default_rng(seed).lognormal(4, 0.7, 256).clip(8, 512).astype(int)
    for calls in (6, 12, 75):
        chosen = lengths[cycle_of(lengths.tolist(), calls)]
        assert (len(chosen), chosen.mean()) == (calls, pytest.approx(lengths.mean(), rel=0.02))
    assert np.percentile(lengths, 98) <= chosen.max()
    assert sorted(chosen) not in (chosen.tolist(), chosen.tolist()[::-1])


@pytest.mark.parametrize(
    ("iterations", "sizes"), [(None, [24] * 4), (300, [75] * 4), (2, [12] * 2)]
)
def test_every_block_is_whole_cycles_of_single_calls(iterations, sizes):
    def time_block(process, samples, calls, settle_s):
        assert (calls, samples % sampler.cycle) == (1, 0)
        return Block([0.001] * samples, None)

    sampler = Sampler(time_block, 0.001, 1, 60, iterations, cycle=12)
    sampler.spent_s = lambda: 0
    while sampler.needs_more(False):
        sampler.take(len(sampler.rounds))
    assert [len(each.samples_s) for each in sampler.rounds] == sizes


def test_a_long_file_is_sampled_from_end_to_end(folder):
    (folder / "t.txt").write_text("\n".join(map(str, range(5000))))
    lines = read_inputs(["t.txt"]).items
    assert (len(set(lines)), lines[0], lines[-1]) == (256, "0", "4999")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("t.txt", b"\n \n", "has no text"),
        ("t.txt", "hé".encode("latin-1"), "not UTF-8"),
        ("t.txt", "hi".encode("utf-16-le"), "not UTF-8"),
        ("t.xlsx", b"a,b", "cannot read t.xlsx"),
        ("t.jsonl", b'{"text": "a"}\n{"text": "b"', "line 2: it is not one JSON object"),
        ("t.jsonl", b'{"query": "a"}', 'line 1: it needs a string under "text"'),
        ("t.jsonl", b'{"text": "a"}\n{"text": "a", "text_pair": "b"}', "line 2: it has a pair"),
        ("t.csv", b"text,text_pair\na,b\nc,d, e", "line 3: it has too many cells"),
        ("t.csv", b'text,text_pair\na,"b\nc,d', "close every quote"),
        ("t.tsv", b"a\tb\nc\td\ne\t", "line 3: one text of its pair is missing"),
        ("t.csv", b"a,b,c\nd,e,f", "3 columns of text"),
        ("t.csv", b"1,2\n3,4", "0 columns of text"),
        ("t.npy", b"", "does not hold plain arrays"),
        ("t.npz", b"PK\x03\x04 cut", "does not hold plain arrays"),
    ],
)
def test_bad_inputs_name_the_cause(folder, name, content, cause):
    (folder / name).write_bytes(content)
    with pytest.raises(UsageError, match=cause):
        read_inputs([name])


def test_pickled_objects_are_not_loaded(folder):
    np.savez(folder / "t.npz", x=np.array([{}], object))
    with pytest.raises(UsageError, match="does not hold plain arrays"):
        read_inputs(["t.npz"])


def test_a_mask_may_be_left_out_and_a_short_batch_begins_again():
    samples = feeds.fitted("m", TEXT, {"arr_0": np.arange(15.0).reshape(5, 3)})
    batch = feeds.batch_of(TEXT, {"batch": 2, **feeds.dims_of(TEXT, samples)}, samples, 2)
    assert batch["input_ids"].tolist() == [[12, 13, 14], [0, 1, 2]]
    assert (batch["input_ids"].dtype, batch["attention_mask"].all()) == (np.int64, True)


@pytest.mark.parametrize(
    ("inputs", "arrays", "cause"),
    [
        (IMAGE, {"x": np.zeros((2, 8, 8, 3))}, "as batch x 3 x height x width, and --inputs gives"),
        (IMAGE, {"x": np.zeros((2, 3, 8, 8), np.uint8)}, "holds bytes"),
        (IMAGE, {"x": np.full((2, 3, 8, 8), np.nan)}, "NaN"),
        (IMAGE, {"x": np.zeros((2, 3, 8, 8)), "y": np.zeros(2)}, "also takes pixel_values"),
        (TEXT, {"input_ids": np.full((2, 4), 0.5)}, "not int64"),
        (TEXT, {"input_ids": np.full((2, 4), 100)}, "outside the model's 100 tokens"),
        (TEXT, {"input_ids": np.ones((2, 4)), "attention_mask": np.ones((3, 4))}, "2 to 3 samples"),
    ],
)
def test_arrays_that_do_not_fit_say_how(inputs, arrays, cause):
    with pytest.raises(UsageError, match=cause):
        feeds.fitted("m", inputs, arrays)


@pytest.mark.parametrize("total", ["past_length + length", "total_length"])
def test_an_axis_that_is_a_sum_is_worked_out(total):
    shapes = {"input_ids": "length", "attention_mask": total, "past": "past_length"}
    inputs = [{"name": n, "dtype": "int64", "shape": ["batch", d]} for n, d in shapes.items()]
    settings = ModelSettings(models=[], dims={"past_length": [0, 7]})
    points = dimension_sets("m", inputs, settings)
    masks = [feeds.draw(inputs, point)["attention_mask"].shape for point in points]
    assert masks == [(1, 128), (1, 135)]


def deviation(found, wanted, pooling=None, **options):
    counted = Deviation(pooling)
    counted.add(found, wanted, **options)
    return counted.loss()


def test_outputs_are_judged_by_the_worst():
    right = {"a": np.ones(4, np.float32), "b": np.array([1, -np.inf], np.float32)}
    assert deviation(right, right).judgement("fp32", 1e-3).fault is None
    for wrong in ({"a": right["a"] * 1.01}, {"a": right["a"] * np.nan}, {"a": np.ones(3)}):
        assert deviation({**right, **wrong}, right).judgement("fp32", 1e-3).fault


def test_padding_and_repeated_samples_count_for_nothing():
    right = np.tile(np.array([[1.0, 0], [1, 0], [1, 0]]), (2, 1, 1))
    found = np.array([[[1.0, 0], [0, 1], [np.nan, 9]], [[5, 5]] * 3])
    pair = {"last_hidden_state": found}, {"last_hidden_state": right}
    options = {"mask": np.array([[1, 1, 0], [1, 1, 1]]), "batch": 2, "fresh": 1}
    counted = deviation(*pair, **options)
    assert counted.judgement("int8", 2).relative == pytest.approx(1)
    assert (counted.cosine, counted.top1_agreement) == (pytest.approx(0.5**0.5), None)
    assert deviation(*pair, "cls", **options).cosine == 1


def test_a_classifier_gets_the_share_of_classes_that_agree():
    right = np.array([[1.0, 0], [0, 1], [1, 0], [0.6, 0.5]])
    found = np.array([[1.0, 0], [0, 1], [1, 0], [0.5, 0.6]])
    counted = deviation({"logits": found}, {"logits": right}, batch=4, fresh=4)
    assert (counted.top1_agreement, counted.cosine) == (0.75, None)


def test_a_repositorys_onnx_files_are_told_apart():
    names = [f"onnx/model{end}.onnx" for end in ("_quantized", "", "_int8", "_uint8", "_q4f16")]
    assert hub.choose(names) == "onnx/model.onnx"
    assert hub.choose(names, "INT8") == "onnx/model_int8.onnx"
    assert {hub.original_of(name) for name in names} == {"onnx/model.onnx"}
    assert hub.choose(["encoder_model.onnx", "decoder_model.onnx"]) is None


@pytest.mark.parametrize("typed", ["50ms", "50 MS", "0.05s", "0.05", 0.05, "50000us"])
def test_a_latency_is_read_in_any_unit(typed):
    assert values.latency(typed, "--max-p99") == pytest.approx(0.05)


@pytest.mark.parametrize(
    ("typed", "cause"), [("50", "50ms or 50s"), ("0", "must be"), ("x", "must")]
)
def test_an_unclear_latency_is_refused(typed, cause):
    with pytest.raises(UsageError, match=cause):
        values.latency(typed, "--max-p99")


def test_inputs_without_a_batch_go_whole_to_every_call():
    shapes = {"x": ["batch", 2], "scale": [], "gain": [2]}
    inputs = [{"name": name, "dtype": "float32", "shape": each} for name, each in shapes.items()]
    samples = feeds.fitted(
        "m", inputs, {"x": np.ones((5, 2)), "scale": np.array(2.0), "gain": np.ones(2)}
    )
    batch = feeds.batch_of(inputs, {"batch": 3}, samples, 1)
    assert [each.shape for each in batch.values()] == [(3, 2), (), (2,)]
    assert feeds.count_of(inputs, samples) == 5


def test_no_output_is_no_agreement():
    assert deviation({}, {}).judgement("fp32", 1e-3).fault
