import json
import shutil
from itertools import chain

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jido.analysis.opening import open_result
from jido.cli.fleet_view import table
from jido.errors import UsageError
from jido.fleet.assess import assess
from jido.fleet.between import pairings
from jido.fleet.hosts import load_roster, read_hosts, save_roster
from jido.fleet.outliers import judge_between
from jido.qualify.bench import blank_case
from jido.report import terminal
from jido.report.documents.fleet import document, heat_map
from jido.schema.fleet import BETWEEN_FILE, Group, Member
from jido.schema.result import Metric
from tests.support.h100_runs import by_cupti, recorded
from tests.support.rigs import DATA
from tests.support.serving import a_run
from tests.support.simulated_fleet import simulate


def slow_compute(*names):
    return lambda name, case, section: 0.85 if name in names and section == "compute" else 1.0


@pytest.mark.parametrize(
    ("count", "slow"), [(2, ["node1"]), (5, ["node0"]), (60, ["node7", "node42"]), (30, [])]
)
def test_the_slow_nodes_are_named_and_no_others(tmp_path, count, slow):
    report = assess(simulate(tmp_path, count, slow_compute(*slow)))
    assert report.exclude == slow
    for outlier in report.groups[0].outliers:
        assert (outlier.gaps[0].metric, outlier.gaps[0].gap_pct) == (
            "all compute",
            pytest.approx(15, abs=3.5),
        )


@pytest.mark.slow
def test_one_figure_of_one_gpu_is_named_with_its_cause(cli, folder):
    def speed(name, case, section):
        return 0.6 if (name, case["device"], case["op"]) == ("node3", "cuda:1", "copy") else 1.0

    def change(name, node):
        if name == "node3":
            for step in node["qualification"]["steps"]:
                if step["devices"] == ["cuda:1"]:
                    step["conditions"] = {"cuda:1": {"reasons": {"heat": 0.9}}}
        if name == "node5":
            node["node"] = "<b>\x1b[2J$(x)"
            node["qualification"]["health"]["findings"] = [
                {"code": "xid", "outcome": "fail", "message": "Xid 79."}
            ]
        for device in node["machine"]["devices"] if name in ("node1", "node2") else ():
            device["driver_version"] = "535.1"

    simulate(folder / "f", 12, speed, change)
    shown = " ".join(cli("fleet", "report", "f").stdout.split())
    assert "node3: copy on cuda:1 is 4" in shown or "node3: copy on cuda:1 is 3" in shown
    assert shown.count("Likely cause: heat") == 1
    assert "nvidia driver is 535.1 on node1, node2, and 550.54.15 elsewhere" in shown
    assert ("Xid 79" in shown, "\x1b" in shown) == (True, False)
    assert (
        cli("fleet", "report", "f", "--exclude", "--fail-on-outliers", code=3).stdout == "node3\n"
    )
    page = cli("fleet", "report", "f", "--html", "-").stdout
    assert ("&lt;b&gt;" in page, "$(x)</b>" in page) == (True, False)


def said(report):
    lines = terminal.render(document(report, "f", baselines=False), 80)
    return " ".join(word for line in lines for word in line.plain.split())


def test_each_gpu_has_its_own_figure_and_none_is_left_out(tmp_path):
    speeds = {"cuda:0": 0.88, "cuda:1": 0.61, "cuda:2": 0.75, "cuda:3": 0.75}

    def speed(name, case, section):
        return speeds.get(case["device"], 1) if (name, case["op"]) == ("node2", "copy") else 1

    report = assess(simulate(tmp_path, 6, speed, gpus=4, noise=0))
    (outlier,) = report.groups[0].outliers
    gaps = [(gap.devices, round(gap.gap_pct)) for gap in outlier.gaps]
    assert gaps == [(["cuda:1"], 39), (["cuda:2", "cuda:3"], 25), (["cuda:0"], 12)]
    assert "copy on cuda:0 is 12% low" in said(report)
    assert report.groups[0].shares["copy, GB/s"] == pytest.approx([1, 1, 0.61, 1, 1, 1], abs=0.005)


def test_no_fault_is_dropped(tmp_path):
    for name in "abcde":
        run = a_run()
        run["machine"]["host_id"], sound = name, run["results"][0]
        broken = {**sound, "status": "crashed", "timing": None}
        if name == "a":
            run["results"] += [
                {**broken, "device": f"cuda:{n}", "reason": f"r{n}"} for n in range(5)
            ]
        if name == "b":
            run["results"] = [{**broken, "status": "skipped", "reason": "no memory"}]
        (tmp_path / f"{name}.json").write_text(json.dumps(run))
    report = assess(tmp_path)
    assert report.exclude == ["a", "b"]
    assert all(f"on cuda:{n}: crashed (r{n})" in said(report) for n in range(5))
    assert "b: None of its cases ran: no memory" in said(report)


def test_a_failure_on_most_nodes_keeps_its_reason_and_is_not_green(tmp_path):
    for name in "abc":
        run = a_run()
        run["results"][0].update(status="crashed", reason="bad stride", timing=None)
        run["machine"]["host_id"] = name
        (tmp_path / f"{name}.json").write_text(json.dumps(run))
    report = assess(tmp_path)
    assert (report.exclude, "crashed (bad stride)" in said(report)) == ([], True)
    (tiles,) = document(report, "f", baselines=False).sections[0].blocks
    assert [cell.tone for cell in tiles.cells if cell.note == "slow or bad"] == [""]


@pytest.mark.parametrize(
    "content", ["", '{"format": "jido", "run', '{"format": "jido"}', "\0" * 99]
)
def test_a_damaged_file_is_a_node_with_no_result(tmp_path, content):
    simulate(tmp_path, 3)
    (tmp_path / "node1.json").write_text(content)
    (tmp_path / "settings.json").write_text('{"racks": 2}')
    report = assess(tmp_path)
    assert (list(report.missing), report.exclude) == (["node1"], ["node1"])
    assert "measured: 2 slow or bad: 0 no result: 1" in said(report)


@pytest.mark.parametrize("state", ["waiting", "running", "cancelled", "lost"])
def test_a_node_with_no_finished_result_fails_the_gate(cli, folder, state):
    fleet = shutil.copytree(DATA / "fleet-v1", folder / "f")
    roster = load_roster(fleet)
    roster.nodes["d"] = Member(state=state)
    save_roster(roster, fleet)
    done = cli("fleet", "report", "f", "--exclude", "--fail-on-outliers", code=3)
    assert "d" in done.stdout.strip().split(",")
    assert "d has no result" in done.stderr


def test_results_that_were_set_aside_are_no_nodes(tmp_path):
    whole, half = json.dumps(a_run()), json.dumps(a_run(complete=False))
    files = {"a.json": whole, "a.unfinished.json": half, "a.unfinished-2.json": "{"}
    files |= {"b.json": half, "b.json.last-finished": whole}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    report = assess(tmp_path)
    assert ([group.nodes for group in report.groups], report.exclude) == ([["a"]], ["b"])


def test_a_damaged_file_of_the_links_leaves_the_rest_of_the_report(tmp_path):
    folder = shutil.copytree(DATA / "fleet-v1", tmp_path / "f")
    (folder / BETWEEN_FILE).write_text("{")
    report = assess(folder)
    assert report.groups[0].nodes == ["a", "b", "c"]
    assert "The links were not judged" in said(report)


def test_the_picture_of_a_large_fleet_keeps_one_slow_node_and_one_unknown():
    nodes = [f"n{number}" for number in range(1000)]
    shares = {f"m{number}": [1.0] * 1000 for number in range(300)}
    shares["m299"][777], shares["m299"][3] = 0.5, None
    facts = {"fingerprint": "", "kind": "run", "hardware": ""}
    group = Group(**facts, nodes=nodes, shares=shares, baselines=dict.fromkeys(shares, 10.0))
    drawn = heat_map(group)
    assert (len(drawn.columns), len(drawn.rows)) == (200, 61)
    assert [spot for row in drawn.rows.values() for spot in row if spot.shade != "usual"] == [
        ("unknown", "n3, m299: no figure"),
        ("lowest", "n777, m299: 5.00, 50% of the median"),
    ]


def test_any_folder_is_grouped_by_hardware_and_each_host_counts_once(tmp_path):
    for name, host, day, fingerprint in [
        ("20260101-000000-aaaaaa", "1", 1, "a"),
        ("20260101-000000-cccccc", "1", 1, "before a repair"),
        ("20260102-000000-bbbbbb", "1", 2, "a"),
        ("twin", "1", 1, "a"),
        ("other", "2", 1, "b"),
    ]:
        run = a_run(created_at=f"2026-01-0{day}T00:00:00Z")
        run["machine"].update(host_id=host, fingerprint=fingerprint)
        (tmp_path / f"{name}.json").write_text(json.dumps(run))
    (tmp_path / "half.json").write_text(json.dumps(a_run(complete=False)))
    (tmp_path / "notes.txt").write_text("hello")
    report = assess(tmp_path)
    unnamed = f"machine-{open_result(tmp_path / 'twin.json').machine.id}"
    assert [group.nodes for group in report.groups] == [[unnamed, "twin"], ["other"]]
    assert (list(report.missing), report.exclude) == (["half"], ["half"])
    assert f"may be one machine: {unnamed}, twin" in report.groups[0].notes[-1]
    assert report.groups[1].notes[0].startswith("Not compared")


@given(st.integers(2, 40))
def test_pairs_never_repeat_and_each_node_has_several(count):
    rounds = pairings(count)
    pairs = [frozenset(pair) for pair in chain(*rounds)]
    assert len(set(pairs)) == len(pairs)
    assert all(len(set(chain(*each))) == 2 * len(each) for each in rounds)
    assert min(sum(node in pair for pair in pairs) for node in range(count)) >= min(count - 1, 3)


@given(st.integers(3, 20), st.integers(0, 2), st.sampled_from([20.0, None]))
def test_a_slow_or_dead_link_is_pinned_on_its_node_and_not_on_its_partners(count, bad, gbs):
    cases = []
    for first, second in chain(*pairings(count)):
        case = blank_case("pair", "all_reduce", None, first=first, second=second)
        if value := gbs if bad in (first, second) else 45.0 + first % 3:
            case.metrics = [Metric(name="busbw", value=value, unit="GB/s", higher_is_better=True)]
        else:
            case.status = "timeout"
        cases.append(case)
    found = judge_between([f"n{n}" for n in range(count)], cases)
    assert [each.node for each in found.outliers] == [f"n{bad}"]


def test_a_hosts_file_as_people_keep_it(tmp_path):
    (file := tmp_path / "hosts").write_bytes(
        b"\xef\xbb\xbfHost\r\n# rack 1\r\n\r\n a slots=8\r\nme@b:2222,  # spare\r\nA\r\n"
    )
    assert read_hosts(file) == ["a", "me@b:2222"]


@pytest.mark.parametrize(
    "line", ["-oProxyCommand=x", "a;b", "$(x)", "a b", "../a", "gpu[1-4]", "_fleet"]
)
def test_a_line_that_is_not_one_host_is_refused(tmp_path, line):
    (file := tmp_path / "hosts").write_text(f"a\n{line}\n")
    with pytest.raises(UsageError, match="line 2"):
        read_hosts(file)


@pytest.mark.slow
def test_a_request_is_checked_before_any_node_is_asked(cli, folder):
    (folder / "hosts").write_text("a\n")
    for arguments, cause in [
        (["run"], "--slurm, or --hosts"),
        (["run", "--hosts=hosts", "--slurm"], "choose one"),
        (["run", "--hosts=hosts", "--dtype=fp33"], "unknown dtype"),
        (["qualify", "--hosts=hosts", "--profile=h900"], "unknown profile"),
    ]:
        assert cause in cli("fleet", *arguments, code=2).stderr


def test_a_folder_of_the_first_format_opens_and_its_view_puts_trouble_first():
    report, roster = assess(DATA / "fleet-v1"), load_roster(DATA / "fleet-v1")
    assert (list(report.missing), report.between.nodes) == (["down"], ["a", "b", "c"])
    roster.nodes = {**{f"n{n}": Member(state="done") for n in range(99)}, **roster.nodes}
    lines = [line.plain for line in table(roster, "", 60, 10)]
    assert (lines[0], lines[1].split()[:2], len(lines)) == ("1 lost, 102 done", ["down", "lost"], 8)
    assert max(map(len, lines)) <= 60


def test_a_node_whose_gpu_was_timed_another_way_is_not_held_against_the_others(tmp_path):
    for number in range(5):
        result = by_cupti(day=number + 1) if number else recorded()
        result.node, result.complete = f"node{number}", True
        (tmp_path / f"node{number}.json").write_text(result.model_dump_json())
    report = assess(tmp_path)
    assert report.exclude == []
    assert any("Not compared" in note and "node0" in note for note in report.groups[0].notes)


@pytest.mark.slow
def test_every_cause_on_a_bad_node_is_named(cli, folder):
    def speed(name, case, section):
        return 0.6 if name == "node3" and case["device"] and section == "compute" else 1.0

    def change(name, node):
        seen = {"cuda:0": {"reasons": {"heat": 0.9}, "other_tenant": True}}
        seen["cuda:1"] = {"reasons": {"hardware_slowdown": 0.9}}
        for step in node["qualification"]["steps"] if name == "node3" else ():
            step["conditions"] = {d: seen[d] for d in step["devices"] if d in seen}
        if name == "node3":
            narrow = {"code": "narrow_link", "outcome": "warn", "device": "cuda:1", "message": "x8"}
            node["qualification"]["health"]["findings"] = [narrow]

    simulate(folder / "f", 6, speed, change, gpus=3, noise=0.01)
    (outlier,) = assess(folder / "f").groups[0].outliers
    assert set(outlier.cause.split("; ")) == {
        "another tenant (cuda:0)",
        "heat (cuda:0)",
        "a hardware slowdown, as from a failing power supply (cuda:1)",
        "a narrow PCIe link (cuda:1)",
        "none shows for cuda:2",
    }
    assert "Likely causes: " in " ".join(cli("fleet", "report", "f").stdout.split())


@pytest.mark.slow
def test_report_shows_a_fleets_folder_as_a_fleet_and_names_the_nodes_of_a_history(cli, folder):
    shutil.copytree(DATA / "released-0.1.0/fleet", folder / "weeks/one")
    assert cli("report", "weeks/one").stdout == cli("fleet", "report", "weeks/one").stdout
    simulate(folder / "plain", 2)
    assert "node1: 2 x NVIDIA" in cli("report", "plain").stdout
