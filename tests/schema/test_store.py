import json

import pytest

import jido
from jido.schema import store
from jido.schema.result import json_schema
from tests.support.made_up import case, result
from tests.support.rigs import DATA, ROOT


def test_the_exported_schema_is_current():
    exported = json.loads((ROOT / "docs/result.schema.json").read_text())
    assert exported == json_schema(), "run scripts/export_schema.py"


def contains(whole, part):
    if isinstance(part, dict):
        return all(key in whole and contains(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(contains, whole, part))
    return whole == part


@pytest.mark.parametrize("path", sorted(DATA.glob("result-v*.json")))
def test_a_file_of_each_format_version_opens_whole(cli, path):
    assert contains(json.loads(cli("report", path, "--json").stdout), json.loads(path.read_text()))
    assert "Fastest" in cli("report", path).stdout


def test_unknown_fields_survive(folder):
    store.save(result(case(from_the_future=[1])), folder / "a.json")
    assert jido.load("a.json").results[0].from_the_future == [1]


def test_the_journal_gives_whole_groups_of_its_own_run_only(folder):
    unfinished = result()
    unfinished.complete = False
    store.save(unfinished, folder / "a.json")
    store.append(unfinished, [case(), case("jax")])
    journal = folder / "a.json.journal"
    line = journal.read_text()
    journal.write_text(line + line.replace("made-up", "other").replace("jax", "x") + line[:90])
    assert [each.backend for each in jido.load("a.json").results] == ["numpy", "jax"]
    journal.write_text("nonsense\n" + line)
    with pytest.raises(jido.JidoError, match="damaged at line 1"):
        jido.load("a.json")


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda text: "", "not valid JSON"),
        (lambda text: text[:200], "not valid JSON"),
        (lambda text: "[" * 200_000, "nested too deeply"),
        (lambda text: "[]", "not a jido result"),
        (lambda text: text.replace('"schema_version": 1', '"schema_version": 2'), "Upgrade jido"),
        (lambda text: text.replace('"tflops":1.0', '"tflops":NaN'), "damaged at results.0.tflops"),
        (lambda text: text.replace('"dropped_reason":null', '"dropped_reason":"x"'), "kept"),
    ],
)
@pytest.mark.slow
def test_bad_files_get_one_line(cli, folder, spoil, words):
    (folder / "a.json").write_text(spoil("".join(store.to_json(result(case())))))
    (line,) = cli("report", "a.json", code=1).stderr.splitlines()
    assert words in line
