"""Set up `.venv` if need be, then run the tests or a jido command in it.

python3 scripts/dev.py run [OPTIONS]    any jido command: run, info, report, compare, ...
python3 scripts/dev.py test             the quick tests, or with JIDO_ALL_TESTS=1 all of them
python3 scripts/dev.py test OPTIONS     pytest, on whichever tests the options select
python3 scripts/dev.py install          the set-up alone
"""

import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
SIDE_BY_SIDE = ("--numprocesses=auto", "--maxprocesses=4", "--dist=loadfile")


def install(extras: str) -> None:
    wanted = b"".join((ROOT / name).read_bytes() for name in ("pyproject.toml", "constraints.txt"))
    digest = hashlib.sha256(wanted + bytes(ROOT)).hexdigest()
    stamp = VENV / f"installed-{extras}.sha256"
    if stamp.exists() and stamp.read_text() == digest:
        return
    print(f"Installing jido[{extras}] into .venv; this happens once.", file=sys.stderr)
    venv.create(VENV, with_pip=True, symlinks=os.name != "nt")
    pip = [PYTHON, "-m", "pip", "install", "--quiet", "--constraint", "constraints.txt"]
    if subprocess.call([*pip, "--editable", f".[{extras}]"], cwd=ROOT, stdout=sys.stderr):
        sys.exit("The install failed; pip's message is above.")
    stamp.write_text(digest)


def main(arguments: list[str]) -> None:
    if sys.version_info < (3, 10):  # noqa: UP036
        sys.exit("jido needs Python 3.10 or later.")
    if not arguments:
        sys.exit(__doc__)
    install("all,dev" if arguments[0] in ("install", "test") else "cpu")
    if arguments[0] == "install":
        return
    command = [str(PYTHON), "-m", "jido", *arguments]
    if arguments[0] == "test":
        os.chdir(ROOT)
        command[2:4] = ["pytest"]
    if arguments == ["test"]:
        tier = "" if os.environ.get("JIDO_ALL_TESTS") else " and not slow"
        side_by_side = subprocess.call([*command, *SIDE_BY_SIDE, "-m", f"not alone{tier}"])
        alone = 0 if tier else subprocess.call([*command, "-m", "alone"])
        sys.exit(alone or side_by_side)
    if os.name == "nt":
        sys.exit(subprocess.call(command))
    os.execv(PYTHON, command)


if __name__ == "__main__":
    main(sys.argv[1:])
