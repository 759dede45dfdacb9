"""Fleets on a real Slurm and through a real sshd."""

import json
import os
import shlex
import signal
import socket
import subprocess
import sys
import threading
import uuid

import psutil
import pytest

import jido
from jido.fleet import connection, engines
from jido.fleet.slurm import request_for
from jido.schema.fleet import Reach
from tests.support import cluster
from tests.support.pythons import environment_with, needing_numpy, python_of
from tests.support.rigs import INTERRUPTIBLE_JIDO, JIDO
from tests.support.serving import wait_for

pytestmark = pytest.mark.slow

TINY = (
    "--bench=matmul",
    "--shape=32x32x32",
    "--dtype=fp32",
    "--backend=numpy",
    "--iterations=4",
    "--processes=1",
)
STUCK = """
import os, time
def f(a, b):
    if os.path.exists({trap!r}) and os.environ.get("SLURMD_NODENAME", "n2") == "n2":
        with open({trap!r}, "a") as file:
            print(os.getpid(), file=file)
        time.sleep(600)
    return a @ b
"""


@pytest.fixture(scope="module")
def slurm():
    with cluster.slurm() as running:
        yield running


@pytest.fixture(scope="module")
def sshd():
    with cluster.sshd() as running:
        yield running


@pytest.fixture
def by_ssh(sshd, folder):
    def options(*hosts, python=sys.executable):
        (folder / "hosts").write_text("\n".join(hosts))
        return "--hosts=hosts", f"--ssh-config={sshd.config}", f"--python={python}", "-o", "out"

    return options


@pytest.fixture
def trap(folder):
    """A kernel that hangs on n2, or through ssh, while this file exists. It notes its pid."""
    (file := folder / "trap").touch()
    (folder / "stuck.py").write_text(STUCK.format(trap=str(file)))
    return file


@pytest.fixture
def noting(folder):
    """A `--python` that notes the devices of each step, and then does this."""

    def option(then):
        card = "${OMPI_MCA_btl_openib_if_include:++nic}"
        line = f'echo "$SLURMD_NODENAME:$CUDA_VISIBLE_DEVICES{card}" >> {folder}/steps'
        (folder / "python").write_text(f"#!/bin/sh\n{line}\n{then}\n")
        (folder / "python").chmod(0o755)
        return f"--python={folder}/python"

    return option


def steps(folder):
    return sorted((folder / "steps").read_text().split())


def started(*arguments, env=None):
    options = *TINY, "--kernel=stuck.py:f", "--timeout=600", *arguments
    return subprocess.Popen(
        [*INTERRUPTIBLE_JIDO, "fleet", "run", *options],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env={**os.environ, **(env or {})},
    )


def caught(trap):
    return psutil.Process(int(wait_for(lambda: trap.read_text().split(), "the kernel")[0]))


def gone(process):
    return wait_for(lambda: not process.is_running() or process.status() == "zombie", "its end")


def report(cli):
    return json.loads(cli("fleet", "report", "out", "--json").stdout)


def test_slurm_qualifies_two_nodes_and_the_collectives_between_them(
    cli, slurm, one_server, noting, folder
):
    team = one_server.client()
    upload = "--upload", f"--url={team.url}", f"--api-key={team.key}"
    options = (
        "--slurm",
        "--nodes=2",
        "--partition=main",
        "--time=10",
        "--cpu",
        "--interconnect-only",
        noting(f'exec {sys.executable} "$@"'),
    )
    done = cli("fleet", "qualify", *options, *upload, "-o", "out", env=slurm.env)
    assert steps(folder) == 2 * ["n1:0,1+nic"] + 2 * ["n2:0,1,2"]
    found = report(cli)
    assert [group["nodes"] for group in found["groups"]] == [["n1", "n2"]]
    assert jido.load("out/n1.json").machine.host_id == jido.load("out/n2.json").machine.host_id
    assert len(found["between"]["busbw_gbs"]) == 7
    assert (set(found["between"]["best_pair_gbs"]), found["between"]["faults"]) == (
        {"n1", "n2"},
        [],
    )
    assert done.stdout.count("Verdict: matches") == 3
    assert {team.get(f"runs/{run['run_id']}")["node"] for run in team.get("runs")["runs"]} == {
        "removed",
        None,
    }
    wait_for(lambda: not slurm.ask("squeue", "-h"), "an empty queue")


def test_a_node_killed_midway_is_named_and_alone_repeated(cli, slurm, trap):
    fleet = started("--slurm", "--nodelist=n[1-2]", "-o", "out", env=slurm.env)
    worker = caught(trap)
    step = next(each for each in worker.parents() if each.name() == "slurmstepd")
    for process in [*step.children(recursive=True), step]:
        process.kill()
    printed = " ".join(fleet.communicate(timeout=200)[0].split())
    assert (fleet.returncode, "n2: lost (" in printed) == (2, True), printed
    assert cli("fleet", "report", "out", "--exclude", "--fail-on-outliers", code=3).stdout == "n2\n"
    first = jido.load("out/n1.json").run_id
    trap.unlink()
    cli("fleet", "run", "--resume", "out", env=slurm.env)
    assert (jido.load("out/n1.json").run_id, jido.load("out/n2.json").node) == (first, "n2")


def test_a_drained_or_unknown_node_holds_nobody_up(cli, slurm):
    slurm.ask("scontrol", "update", "NodeName=n2", "State=DRAIN", "Reason=bad fan")
    try:
        cli("fleet", "run", *TINY, "--nodelist=n[1-3]", "-o", "out", env=slurm.env, code=2)
    finally:
        slurm.ask("scontrol", "update", "NodeName=n2", "State=RESUME")
    missing = report(cli)["missing"]
    assert ("bad fan" in missing["n2"]["detail"], missing["n3"]["detail"]) == (
        True,
        "Slurm knows no such node",
    )
    refused = cli("fleet", "run", "--nodes=1", "--partition=no; touch x", env=slurm.env, code=1)
    assert "invalid partition" in refused.stderr.lower()


def test_inside_an_allocation_it_takes_that_jobs_nodes(slurm, folder):
    command = ["salloc", "--nodes=2", *JIDO, "fleet", "run", *TINY, "--slurm", "-o", "out"]
    subprocess.run(
        command, env={**os.environ, **slurm.env}, stdin=subprocess.DEVNULL, timeout=200, check=True
    )
    assert {file.stem for file in (folder / "out").glob("n*.json")} == {"n1", "n2"}


@pytest.mark.parametrize(
    ("asked", "inside"),
    [
        ("--gpus=4", False),
        ("--gpus-per-task=1 --ntasks=2", False),
        ("--gres=gpu:h100:1", False),
        ("--gpus-per-task=1 --ntasks=2", True),
        ("--gpus-per-node=1", True),
        ("--gpus=2 --ntasks-per-gpu=1 --gpu-bind=single:1", True),
    ],
)
def test_a_step_has_all_its_nodes_gpus_however_the_job_asked(slurm, noting, folder, asked, inside):
    command = [*JIDO, "fleet", "run", "--slurm", noting("exit 1")]
    if inside:
        command = ["salloc", "--nodes=2", "--exclusive", *asked.split(), *command]
    else:
        command += ["--nodes=2", *(f"--slurm-option={each}" for each in asked.split())]
    slurm.ask(*command)
    assert steps(folder) == ["n1:0,1+nic", "n2:0,1,2"]


def test_a_step_has_only_the_gpus_of_a_job_that_shares_its_node(slurm, noting, folder):
    job = "salloc", "--nodelist=n2", "--gres=gpu:a100:2", "--mem-per-gpu=100"
    slurm.ask(*job, *JIDO, "fleet", "run", "--slurm", noting("exit 1"))
    assert steps(folder) == ["n2:1,2"]


def test_a_node_without_gpus_takes_part_beside_the_others(cli, slurm, noting, folder):
    options = "--nodelist=n[1-2],plain", "--partition=all", noting("exit 1")
    cli("fleet", "run", *options, env=slurm.env, code=1)
    assert steps(folder) == ["n1:0,1+nic", "n2:0,1,2", "plain:"]


@pytest.mark.parametrize(
    ("held", "asked"),
    [
        ("gpu:8(IDX:0-7)", "--gpus-per-socket=1"),
        ("gpu:(null):2(IDX:0-1)", "--gpus-per-socket=1"),
        ("gpu:1g.5gb:2(IDX:0,2),gpu:3g.20gb:1(IDX:1)", "--gpus-per-socket=1"),
        ("bandwidth(CNT:4),gpu:2(IDX:0-1),shard:8(IDX:0-1)", "--gpus-per-socket=1"),
        ("nic(IDX:0,2-3),fpga:a:1(IDX:0),fpga:b:1(IDX:1)", "--gres=nic:3,fpga:2"),
        ("shard:2(2/8,0/8)", ""),
        ("", "--gres=none"),
    ],
)
def test_a_step_asks_for_the_whole_devices_that_the_job_holds(held, asked):
    assert list(request_for(held)) == asked.split()


def test_nodes_under_maintenance_are_used_through_their_reservation(cli, slurm, noting, folder):
    reservation = "ReservationName=burn-in", "StartTime=now", "Duration=30", "Users=root"
    slurm.ask("scontrol", "create", *reservation, "Nodes=n2", "Flags=MAINT,IGNORE_JOBS")
    try:
        wait_for(lambda: "maint" in slurm.ask("sinfo", "-h", "-nn2", "-o%T"), "the reservation")
        options = "--nodelist=n2", noting("exit 1"), "-o", "out"
        assert "--reservation" in cli("fleet", "run", *options, env=slurm.env, code=1).stderr
        again = "fleet", "run", "--resume", *options
        assert "not found" in cli(*again, "--reservation=other", env=slurm.env, code=1).stderr
        cli(*again, "--reservation=burn-in", env=slurm.env, code=1)
        assert steps(folder) == ["n2:0,1,2"]
    finally:
        wait_for(lambda: not slurm.ask("squeue", "-h"), "an empty queue")
        slurm.ask("scontrol", "delete", "ReservationName=burn-in")


@pytest.mark.parametrize("engine", ["slurm", "ssh"])
def test_ctrl_c_cancels_the_remote_work(engine, request, trap, cli):
    if engine == "ssh":
        fleet = started(*request.getfixturevalue("by_ssh")("a", "b"), "--parallel=1")
    else:
        slurm = request.getfixturevalue("slurm")
        fleet = started("--nodelist=n2", "-o", "out", env=slurm.env)
    worker = caught(trap)
    fleet.send_signal(signal.SIGINT)
    assert "--resume out" in fleet.communicate(timeout=100)[0]
    assert (fleet.returncode, gone(worker), len(trap.read_text().split())) == (130, True, 1)
    assert {each["state"] for each in report(cli)["missing"].values()} == {"cancelled"}
    if engine == "slurm":
        wait_for(lambda: not slurm.ask("squeue", "-h"), "an empty queue")


def test_ssh_takes_files_along_and_lets_no_shell_see_an_argument(cli, by_ssh, folder):
    mark = f"ran-{uuid.uuid4().hex}"
    (odd := folder / f"it's $(touch {mark})").mkdir()
    (odd / "k.py").write_text("def f(a, b):\n    return a @ b\n")
    (folder / "shapes.csv").write_text("m,k,n\n8,16,24\n")
    (folder / "suite.toml").write_text('bench = "matmul"\nshape = "shapes.csv"\n')
    options = "--suite=suite.toml", f"--kernel={odd}/k.py:f", *TINY[2:]
    cli("fleet", "run", *by_ssh("a", "down", "stranger", "b"), *options, code=2)
    result = jido.load("out/b.json")
    assert [(case.backend, case.shape, case.status) for case in result.results] == [
        ("numpy", "8x16x24", "ok"),
        ("f", "8x16x24", "ok"),
    ]
    assert "jido-fleet-" in result.settings.kernel[0].path
    assert not os.path.exists(os.path.expanduser(f"~/{mark}"))
    missing = report(cli)["missing"]
    assert "Connection refused" in missing["down"]["detail"]
    assert "Host key verification failed" in missing["stranger"]["detail"]


def test_a_node_that_hangs_is_given_up_and_stopped(by_ssh, trap):
    fleet = started(*by_ssh("a"), "--node-timeout=10")
    worker = caught(trap)
    assert "it hangs" in fleet.communicate(timeout=100)[0]
    assert (fleet.returncode, gone(worker)) == (1, True)


def ssh_to(server, host):
    reach = Reach(engine="ssh", options=[f"-F{server.config}"], python=sys.executable)
    return engines.Access(reach, [host]).command(host)


@pytest.mark.parametrize("host", ["a", "behind-a"])
def test_a_connection_that_a_busy_sshd_drops_is_tried_again(host, monkeypatch):
    def only_place():
        taken = socket.create_connection(("127.0.0.1", server.port))
        return taken if taken.recv(4) == b"SSH-" else taken.close()

    with cluster.sshd("MaxStartups 1") as server, wait_for(only_place, "sshd") as waiting:
        with monkeypatch.context() as patch:
            patch.setattr(connection, "_RETRY_WAITS_S", (0, 0))
            with pytest.raises(connection.Lost, match=r"dropped 3 times .* lower --parallel"):
                connection.connect(ssh_to(server, host), threading.Event())
        with connection.connect(ssh_to(server, host), threading.Event(), lambda _: waiting.close()):
            assert waiting.fileno() == -1


@pytest.mark.parametrize(
    ("host", "why"),
    [
        ("keyless", "Permission denied"),
        ("behind-keyless", "Permission denied"),
        ("stranger", "Host key verification failed"),
        ("down", "Connection refused"),
        ("behind-down", "Connection refused"),
    ],
)
def test_a_refusal_is_not_tried_again(sshd, host, why):
    with pytest.raises(connection.Lost, match=why):
        connection.connect(ssh_to(sshd, host), threading.Event(), pytest.fail)


def test_work_that_has_started_is_not_repeated_when_its_connection_drops(by_ssh, trap):
    fleet = started(*by_ssh("a"))
    worker = caught(trap)
    next(each for each in worker.parents() if each.name().startswith("sshd")).kill()
    assert "a: lost (" in " ".join(fleet.communicate(timeout=100)[0].split())
    assert (fleet.returncode, gone(worker), len(trap.read_text().split())) == (1, True, 1)


@pytest.mark.parametrize("version", ["2.7", "3.6", "3.9"])
def test_a_host_with_an_old_python_is_told_so(cli, by_ssh, version):
    cli("fleet", "run", *by_ssh("a", python=python_of(version)), "--install", code=1)
    assert f"is Python {version}, and jido needs 3.10" in report(cli)["missing"]["a"]["detail"]


def test_a_jido_on_the_path_measures_the_python_that_is_named(cli, slurm, folder):
    python = environment_with(folder / "own", "3.10", "numpy==1.21.5")
    (folder / "jido").write_text(f'#!/bin/sh\nexec {shlex.join(JIDO)} "$@"\n')
    (folder / "jido").chmod(0o755)
    env = {**slurm.env, "PATH": f"{folder}:{os.environ['PATH']}"}
    (folder / "python").write_text(f'#!/bin/sh\nexec {python} -I "$@"\n')  # Without PYTHONPATH.
    (folder / "python").chmod(0o755)
    cli("fleet", "run", "--nodelist=n1", f"--python={folder}/python", *TINY, "-o", "out", env=env)
    assert jido.load("out/n1.json").environment.backends["numpy"].version == "1.21.5"


def test_a_host_without_jido_is_given_it_and_keeps_its_own_numpy(cli, by_ssh, folder):
    """This NumPy, which Ubuntu 22.04 has, is older than any that jido can be installed beside."""
    python = environment_with(folder / "own", "3.10", "numpy==1.21.5")
    before = sorted((folder / "own").glob("lib/*/site-packages/*"))
    options = by_ssh("a", python=python)
    (folder / "k.py").write_text(needing_numpy("1.21.5"))
    options += "--kernel=k.py:f", *TINY
    assert "Add --install" in cli("fleet", "run", *options, code=1).stderr
    cli("fleet", "run", "--resume", "-o", "out", "--install")
    result = jido.load("out/a.json")
    assert result.environment.backends["numpy"].version == "1.21.5"
    assert [case.status for case in result.results] == ["ok", "ok"]
    assert sorted((folder / "own").glob("lib/*/site-packages/*")) == before
