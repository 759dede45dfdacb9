from collections.abc import Sequence

import click

from jido.cli.options import examples
from jido.errors import JidoError
from jido.report.units import plain


@click.command(epilog=examples("jido setup --dry-run", "jido setup pytorch jax --cuda12"))
@click.argument("backends", nargs=-1, metavar="[BACKEND]...")
@click.option("--cuda12", is_flag=True, help="Take the CUDA 12 builds, whatever is detected.")
@click.option("--cuda13", is_flag=True, help="Take the CUDA 13 builds, whatever is detected.")
@click.option("--dry-run", is_flag=True, help="Show the commands, and install nothing.")
@click.option("--list", "listing", is_flag=True, help="List the environments made so far.")
@click.option("--remove", is_flag=True, help="Remove the environments of these backends.")
def setup(
    backends: Sequence[str], cuda12: bool, cuda13: bool, dry_run: bool, listing: bool, remove: bool
) -> int:
    """Install the backends' builds that suit this machine.

    Each gets an environment of its own, which later commands find by themselves. If you name no
    BACKEND, it installs each one that is missing or lacks support for your hardware. This downloads
    packages, often several GB for each backend.
    """
    from jido.config.values import backend_name, words

    names = list(dict.fromkeys(map(backend_name, words(backends, "BACKEND") if backends else [])))
    if cuda12 and cuda13:
        raise click.UsageError("Choose one of --cuda12 and --cuda13.")
    if remove and (listing or not names):
        raise click.UsageError("--remove takes the names of backends, and no --list.")
    if listing:
        return _list(names)
    if remove:
        return _remove(names, dry_run)
    return _install(names, 12 if cuda12 else 13 if cuda13 else None, dry_run)


def _say(text: str) -> None:
    click.echo(plain(text))


def _list(names: Sequence[str]) -> int:
    from jido.backends import RUNNABLE
    from jido.hardware.environments import environments_folder, manifest_of

    folders = [environments_folder() / name for name in names or RUNNABLE]
    for folder in filter(lambda each: each.exists(), folders):
        made = manifest_of(folder.name)
        state = (
            f"{made.version or 'untested'} for {made.build}" if made else "broken; set it up again"
        )
        _say(f"{folder.name:12} {state:24} {folder}")
    if not any(folder.exists() for folder in folders):
        _say(f"No environments in {environments_folder()}.")
    return 0


def _remove(names: Sequence[str], dry_run: bool) -> int:
    from jido.hardware.environments import environments_folder
    from jido.setup.install import remove

    if absent := [name for name in names if not (environments_folder() / name).exists()]:
        raise JidoError(f"there is no environment for {absent[0]}. See jido setup --list.")
    for name in names:
        if not dry_run:
            remove(name)
        _say(f"{'Would remove' if dry_run else 'Removed'} {environments_folder() / name}")
    return 0


def _install(names: Sequence[str], cuda: int | None, dry_run: bool) -> int:
    from jido.backends import BACKENDS, RUNNABLE
    from jido.cli.output import tell
    from jido.hardware.environments import manifest_of
    from jido.hardware.scan import scan
    from jido.hardware.software import prefers_own
    from jido.setup.builds import choose_build, machine_flavour
    from jido.setup.install import install, install_command

    for backend in (BACKENDS[name] for name in names if BACKENDS[name].package):
        raise JidoError(f"{backend.name} comes from the package {backend.package}. Use pip for it.")
    found, failed = scan(), []
    flavour = machine_flavour(found.machine, cuda)
    builds = {name: choose_build(name, flavour, found.machine) for name in names or RUNNABLE}
    if unsuited := [name for name in names if builds[name] is None]:
        if flavour.startswith("cuda"):
            raise JidoError(f"{unsuited[0]} has no release that jido can use for a GPU this old.")
        kinds = " or ".join(BACKENDS[unsuited[0]].devices)
        raise JidoError(f"{unsuited[0]} needs a {kinds} GPU. To install it anyway, add --cuda12.")
    for build in filter(None, builds.values()):
        name, made = build.backend, manifest_of(build.backend)
        shadowed = prefers_own(BACKENDS[name], build.flavour)
        if not names and (shadowed or (made and made.build == build.flavour)):
            _say(f"{name}: already here")
            continue
        _say(f"{name} for {build.flavour}: {install_command(build)}")
        try:
            if not dry_run:
                _say(f"  {name} {install(build, found).version or '(untested here)'} is ready.")
        except JidoError as error:
            failed.append(name)
            tell(f"{name} was left as it was: {error}", "red")
        if shadowed:
            _say(f"  Runs prefer the {name} that you installed yourself.")
        if build.advice:
            _say(f"  {build.advice}")
    if failed:
        raise JidoError(f"could not set up {', '.join(failed)}.")
    return 0
