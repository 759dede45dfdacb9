"""Backends from other packages: the example, installed for real, and broken ones."""

import json
import os
import subprocess
import sys

import pytest
from uv import find_uv_bin

import jido
from jido.backends import RUNNABLE
from tests.support.rigs import ROOT

pytestmark = pytest.mark.slow

EXAMPLE = ROOT / "examples" / "jido-scipy"
QUICK = ("--shape=48x32x40", "--dtype=fp32", "--iterations=4", "--processes=1")
ROW = "from jido.backends import Backend\nBACKEND = Backend({})"
GOOD = "'odd', ('numpy',), 'numpy', 'jido.backends.numpy'"


def on_path(*folders):
    paths = [*map(str, folders), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {"PYTHONPATH": os.pathsep.join(paths)}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    install = [find_uv_bin(), "pip", "install", "--no-deps", "--python", sys.executable]
    subprocess.run([*install, "--target", site, EXAMPLE], check=True)
    return site


def write_package(site, name, source, package="odd_one"):
    """What an installer leaves behind."""
    record = site / f"{package}-1.0.dist-info"
    record.mkdir(parents=True)
    (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1.0\n")
    (record / "entry_points.txt").write_text(f"[jido.backends]\n{name} = {package}:BACKEND\n")
    (site / f"{package}.py").write_text(source)
    return site


def outcomes(path="a.json"):
    return {case.label: case.status for case in jido.load(path).results}


def words(text):
    return " ".join(text.split())


def test_the_example_passes_the_contract(site, folder):
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", EXAMPLE / "tests"],
        capture_output=True,
        text=True,
        env={**os.environ, **on_path(site)},
        check=False,
    )
    assert done.returncode == 0, done.stdout
    assert "9 passed" in done.stdout


def test_it_is_listed_and_joins_a_default_run(cli, site):
    scan = json.loads(cli("info", "--json", env=on_path(site)).stdout)
    assert scan["environment"]["backends"]["scipy"]["available"]
    assert "scipy" in cli("info", env=on_path(site)).stdout
    assert "scipy" in cli("run", *QUICK, "--dry-run", env=on_path(site)).stdout
    assert "scipy" not in cli("setup", "--dry-run", env=on_path(site)).stdout


def test_it_can_be_named_and_its_results_open_without_it(cli, site, folder, one_server):
    (folder / "k.py").write_text("def mine(a, b):\n    return a @ b\n")
    named = ("--backend=numpy,SciPy", "--baseline=scipy", "--kernel=k.py:mine@scipy")
    cli("run", *QUICK, *named, "-o", "a.json", env=on_path(site))
    assert outcomes() == {"numpy": "ok", "scipy": "ok", "mine": "ok"}
    numpy, scipy, _ = jido.load("a.json").results
    assert (numpy.speedup.baseline, scipy.implementation) == ("scipy", "sgemm")

    assert "scipy" not in RUNNABLE
    with_it = cli("report", "a.json", "--plain", env=on_path(site)).stdout
    assert "scipy" in with_it
    assert cli("report", "a.json", "--plain").stdout == with_it
    assert "scipy" in cli("compare", "a.json", "a.json", "--json").stdout
    team = one_server.client()
    cli("upload", "a.json", f"--url={team.url}", f"--api-key={team.key}")
    stored = team.get(f"runs/{jido.load('a.json').run_id}")
    assert [case["backend"] for case in stored["results"]] == ["numpy", "scipy", "mine"]


def test_another_interpreter_uses_its_own_copy_or_says_that_it_has_none(cli, site, folder):
    for name, path in (("with", on_path(site)["PYTHONPATH"]), ("without", "")):
        (folder / name).write_text(f'#!/bin/sh\nPYTHONPATH="{path}" exec {sys.executable} "$@"\n')
        (folder / name).chmod(0o755)
    envs = ("--env=with=./with", "--env=without=./without")
    done = cli("run", *QUICK, "--backend=scipy,numpy", *envs, "-o", "a.json", env=on_path(site))
    found = outcomes()
    assert (found["scipy@with"], found["scipy@without"]) == ("ok", "skipped")
    assert "provides scipy" in words(done.stderr)


@pytest.mark.parametrize(
    ("name", "source", "reason"),
    [
        ("odd", "import absent_module", "No module named 'absent_module'"),
        ("odd", "print('hello'); raise SystemExit(3)", "SystemExit: 3"),
        ("odd", "BACKEND = 1", "is not a jido.backends.Backend"),
        ("other", ROW.format(GOOD), "is not a jido.backends.Backend of that name"),
        ("numpy", "raise SystemExit", "its name is taken"),
        ("torch", "raise SystemExit", "its name is taken"),
        ("a@b", ROW.format(GOOD), "its name must be one word"),
        ("odd", ROW.format("'odd', 'numpy', 'numpy', 'x'"), "distributions must be a tuple"),
        ("odd", ROW.format("'odd', ('a',), 'absent.part', 'x'"), "top-level modules"),
        ("odd", ROW.format("'odd', ('a',), 'numpy'"), "no adapter"),
        ("odd", ROW.format(GOOD + ", devices=('tpu',)"), "devices must be among"),
        ("odd", ROW.format(GOOD + ", ('eager', 'compiled')"), "one mode"),
        ("odd", ROW.format(GOOD + ", cpu_variables={'A': 1}"), "dict of strings"),
    ],
)
def test_a_faulty_row_is_a_warning(cli, folder, name, source, reason):
    done = cli("info", "--json", env=on_path(write_package(folder / "site", name, source)))
    backends = json.loads(done.stdout)["environment"]["backends"]
    assert backends["numpy"]["available"]
    assert name == "numpy" or name not in backends
    assert f"{name!r} of the package odd_one is not used" in words(done.stderr)
    assert reason in words(done.stderr)


def test_a_faulty_one_harms_no_other_and_says_why_when_named(cli, site, folder):
    write_package(folder / "site", "odd", "import absent_module")
    write_package(folder / "site", "scipy", "raise SystemExit", "second")
    write_package(
        folder / "site", "lame", ROW.format("'lame', ('numpy',), 'numpy', 'gone'"), "third"
    )
    env = on_path(site, folder / "site")
    done = cli("run", *QUICK, "--backend=numpy,scipy,lame", "-o", "a.json", env=env)
    assert outcomes() == {"numpy": "ok", "scipy": "ok", "lame": "skipped"}
    assert words(done.stderr).count("of the package second is not used: its name is taken") == 1
    assert "No module named 'gone'" in words(done.stderr)
    assert "absent_module" in cli("run", "--backend=odd", env=env, code=2).stderr


def test_help_loads_no_plugin(cli, folder):
    site = write_package(folder / "site", "odd", "open('loaded', 'w')")
    cli("--help", env=on_path(site))
    assert not (folder / "loaded").exists()
