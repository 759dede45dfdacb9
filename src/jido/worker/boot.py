"""A worker's entry point, run as a script by any interpreter: `python boot.py PARENT_PID SERVER`.

It loads jido from this file's own location. Putting that location on `sys.path` would also
hand the worker the parent's NumPy, and silently measure the wrong build.

Every Python must be able to parse this file, or an old one could not be told that it is too old.
So it has no functions, whose annotations Python 2 would refuse.
"""

import sys

if sys.version_info < (3, 10):  # noqa: UP036
    sys.exit("it is Python {}.{}, and jido needs 3.10 or later".format(*sys.version_info))
if __name__ == "__main__" and not getattr(sys.flags, "safe_path", False):
    del sys.path[0]

import faulthandler
import os
from importlib.util import module_from_spec, spec_from_file_location
from pkgutil import resolve_name

_SERVERS = {
    "ceilings": "jido.worker.ceilings:CeilingServer",
    "kernels": "jido.worker.kernels:KernelServer",
    "models": "jido.worker.model_server:ModelServer",
    "reference": "jido.worker.reference:ReferenceServer",
    "runbook": "jido.worker.runbook.server:RunbookServer",
    "training": "jido.worker.training_server:TrainingServer",
    "storage": "jido.worker.runbook.storage:StorageServer",
}

if __name__ == "__main__":
    # Move the conversation off stdin and stdout, where any library or kernel may write.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    faulthandler.enable(all_threads=False)

    # Without this package OpenVINO and NNCF send nothing. Its older releases have no switch but
    # CI=true, which they read at every conversion, and which would change what users' code does.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]

    folder = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    init = os.path.join(folder, "__init__.py")
    spec = spec_from_file_location("jido", init, submodule_search_locations=[folder])
    assert spec
    assert spec.loader
    sys.modules["jido"] = module_from_spec(spec)
    spec.loader.exec_module(sys.modules["jido"])
    from jido.worker.lifetime import tie_to_parent

    tie_to_parent(int(sys.argv[1]))  # Before NumPy's import, which takes a while.
    from jido.worker.loop import serve

    if sys.platform != "win32":
        sys.modules["torch.utils.file_baton"] = resolve_name("jido.ops.extensions")
    server = sys.argv[2]
    if server == "fork":
        from jido.worker.fork_server import serve_forks

        server = serve_forks(requests, replies, sys.argv[3:])
    if server == "reference":
        from jido.worker.files_read import note_opened_files

        note_opened_files()
    serve(resolve_name(_SERVERS[server])(), requests, replies)
