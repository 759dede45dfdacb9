"""`jido setup`: the choice of builds, and one real install."""

import json
import subprocess
import sys
from types import SimpleNamespace

import pytest

import jido
from jido.backends import RUNNABLE
from jido.errors import JidoError
from jido.schema.device import Device
from jido.setup.builds import choose_build, machine_flavour
from jido.setup.install import install_command


@pytest.fixture(scope="module")
def machine():
    plain = jido.scan().machine
    return lambda *devices: plain.model_copy(
        update={"devices": list(devices), "hidden_devices": []}
    )


def nvidia(capability, cuda):
    return Device(vendor="nvidia", compute_capability=capability, cuda_version=cuda)


@pytest.mark.parametrize(
    ("device", "backend", "expected"),
    [
        (nvidia("9.0", "13.0"), "pytorch", "--torch-backend cu130"),
        (nvidia("9.0", "12.4"), "onnxruntime", "onnxruntime-gpu[cuda,cudnn]>=1.23,<1.27"),
        (nvidia("7.0", "13.0"), "triton", "--torch-backend cu126"),
        (nvidia("7.0", "12.4"), "tensorrt", "tensorrt-cu12>=10,<10.5"),
        (nvidia("12.0", "12.8"), "pytorch", "--torch-backend cu128"),
        (nvidia("9.0", "13.0"), "tensorrt", "tensorrt-cu13"),
        (nvidia("9.0", "13.0"), "tensorrt", "'nvidia-cuda-cupti>=13,<14'"),
        (nvidia("9.0", "12.4"), "onnxruntime", "nvidia-cuda-cupti-cu12"),
        (nvidia("9.0", "13.0"), "llama.cpp", "CMAKE_ARGS=-DGGML_CUDA=ON"),
        (Device(vendor="amd"), "jax", "jax[rocm7-local]"),
        (Device(vendor="amd", state="no_driver"), "pytorch", "--torch-backend cpu"),
        (Device(vendor="intel"), "pytorch", "--torch-backend xpu"),
        (Device(vendor="apple"), "jax", "jax-metal"),
        (Device(vendor="apple"), "llama.cpp", "-DGGML_METAL=ON"),
    ],
)
def test_the_build_suits_the_hardware(machine, device, backend, expected):
    here = machine(device)
    assert expected in install_command(choose_build(backend, machine_flavour(here, None), here))


def test_python_3_10_gets_builds_that_exist_for_it(machine, monkeypatch):
    here = machine(nvidia("9.0", "13.0"))
    monkeypatch.setattr("jido.setup.builds.sys", SimpleNamespace(version_info=(3, 10), platform=""))
    flavours = [choose_build(x, "cuda 13", here).flavour for x in ("jax", "onnxruntime", "pytorch")]
    assert flavours == ["cuda 12", "cuda 12", "cuda 13"]


def test_no_tensorrt_is_offered_for_pascal(machine):
    assert choose_build("tensorrt", "cuda 12", machine(nvidia("6.1", "12.4"))) is None


def test_every_backend_has_a_build_for_nvidia(machine):
    assert all(choose_build(name, "cuda 12", machine()) for name in RUNNABLE)


@pytest.mark.parametrize(
    ("gpu", "asked", "why"),
    [
        (nvidia("9.0", "12.4"), 13, "up to 12.4, not 13. Update it, or use --cuda12"),
        (nvidia("7.0", "13.0"), 13, "dropped this GPU"),
        (nvidia("7.0", "11.8"), None, "up to 11.8, not 12"),
    ],
)
def test_a_cuda_that_cannot_run_here_is_refused(machine, gpu, asked, why):
    with pytest.raises(JidoError, match=why):
        machine_flavour(machine(gpu), asked)


def test_a_dry_run_shows_the_commands_and_makes_nothing(cli, folder):
    done = cli("setup", "TensorRT,llama.cpp", "--cuda13", "--dry-run", env={"JIDO_HOME": "home"})
    assert "tensorrt for cuda 13: uv pip install" in done.stdout
    assert "-DGGML_CUDA=ON && cmake --build" in done.stdout
    assert not (folder / "home").exists()


@pytest.fixture
def bare_jido(folder):
    """This jido, in an interpreter where ONNX Runtime cannot be found."""
    hide = (
        "import importlib.util as u; f = u.find_spec\n"
        "u.find_spec = lambda name: None if name.startswith('onnx') else f(name)\n"
        "from jido.cli.main import main; main()"
    )

    def run(*arguments):
        command = [sys.executable, "-c", hide, *arguments]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


@pytest.mark.slow
def test_install_use_survive_a_failure_and_remove(cli, bare_jido, folder, monkeypatch):
    home = folder / "my home"
    monkeypatch.setenv("JIDO_HOME", str(home))
    (home / "envs" / ".draft-4194305").mkdir(parents=True)
    assert "is ready" in bare_jido("setup", "onnxruntime")
    assert "onnxruntime" in cli("setup", "--list").stdout

    offline = {"UV_OFFLINE": "1", "UV_CACHE_DIR": str(folder / "empty")}
    assert "left as it was" in cli("setup", "onnxruntime", "jax", env=offline, code=1).stderr
    assert [each.name for each in (home / "envs").iterdir()] == ["onnxruntime"]

    bare_jido("run", "--backend=onnxruntime", "--shape=8x8x8", "--dtype=fp32", "--cpu", "-oa.json")
    result = json.loads((folder / "a.json").read_text())
    assert result["results"][0]["status"] == "ok"
    assert result["environment"]["backends"]["onnxruntime"]["managed"]

    cli("setup", "--remove", "onnxruntime")
    assert not list((home / "envs").iterdir())
    assert "no environment" in cli("setup", "--remove", "onnxruntime", code=1).stderr
