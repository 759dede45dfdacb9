"""Make and remove environments. One appears under its name only when whole and proven."""

import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import psutil

from jido.backends import BACKENDS
from jido.errors import JidoError, failing_to
from jido.hardware.environments import MANIFEST, Manifest, environments_folder, python_in
from jido.harness.group import START_LIMIT_S
from jido.harness.implementation import Implementation, by_provider
from jido.harness.placement import CPU, choose_placements
from jido.harness.pool import Pool, Unreachable
from jido.schema.machine import Scan
from jido.setup.builds import Build

_DRAFT = ".draft-"


def install_command(build: Build) -> str:
    variables = [f"{name}={shlex.quote(value)}" for name, value in build.variables.items()]
    command = shlex.join(["uv", "pip", "install", *build.options, *build.requirements])
    return " ".join([*variables, command])


def install(build: Build, scan: Scan) -> Manifest:
    """An earlier environment of that backend stays until the new one has computed correctly."""
    if build.compiler and not scan.environment.compilers[build.compiler].available:
        raise JidoError(f"it is built from source, and needs {build.compiler} on the PATH.")
    with _workplace() as place:
        draft, final = place / "new", environments_folder() / build.backend
        _uv(["venv", "--quiet", "--relocatable", "--python", sys.executable, str(draft)], {}, place)
        python = str(python_in(draft))
        arguments = ["pip", "install", "--python", python, *build.options, *build.requirements]
        _uv(arguments, build.variables, place)
        manifest = Manifest(build=build.flavour, version=_prove(build, python, scan))
        (draft / MANIFEST).write_text(manifest.model_dump_json(), encoding="utf-8")
        if final.exists():
            final.rename(place / "old")
        draft.rename(final)
    return manifest


def remove(backend: str) -> None:
    with _workplace() as place:
        (environments_folder() / backend).rename(place / "old")


@contextmanager
def _workplace() -> Iterator[Path]:
    folder = environments_folder()
    place = folder / f"{_DRAFT}{os.getpid()}"
    for left in folder.glob(f"{_DRAFT}*"):  # By a process that was killed outright.
        owner = left.name.removeprefix(_DRAFT)
        if left == place or (owner.isdecimal() and not psutil.pid_exists(int(owner))):
            shutil.rmtree(left, ignore_errors=True)
    try:
        with failing_to(f"write in {folder}", advice="Set JIDO_HOME."):
            place.mkdir(parents=True)
            yield place
    finally:
        shutil.rmtree(place, ignore_errors=True)


def _uv(arguments: list[str], variables: Mapping[str, str], place: Path) -> None:
    """Run away from the user's project, whose own uv settings are not meant for this."""
    command = [sys.executable, "-m", "uv", *arguments]
    environment = {**os.environ, **variables}
    if subprocess.call(command, env=environment, cwd=place, stdout=sys.stderr):
        raise JidoError("uv could not install it; its message is above.")


def _prove(build: Build, python: str, scan: Scan) -> str | None:
    """Have it compute on the device that it is for, if that is here, and return its version."""
    placements = [each for each in choose_placements([], scan) if each.kind == build.kind]
    # Apple's JAX plug-in may fail the check. The environment then still serves the CPU.
    optional = (build.backend, build.kind) == ("jax", "metal")
    placement = placements[0] if placements and not optional else CPU
    implementation = by_provider(
        Implementation(build.backend, build.backend, python, placement=placement)
    )[0]
    with Pool(scan.machine.cpu, START_LIMIT_S) as pool:
        pool.start([(implementation, 0)])
    failure = pool.broken.get(implementation)
    untestable = placement.kind not in BACKENDS[build.backend].devices
    if failure and not (untestable and isinstance(failure, Unreachable)):
        raise JidoError(f"it installed, but fails on {placement.id}: {failure.reason}")
    return pool.facts.get(implementation, {}).get("version")
