"""The fixture `check_kernel`. pytest loads this for every test, so it imports nothing more."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from jido.harness.warm import Warm
    from jido.schema.result import Result


@pytest.fixture(scope="session")
def _jido_workers() -> Iterator["Warm"]:
    from jido.harness.warm import Warm

    yield (warm := Warm(also=("pytest", "cloudpickle")))
    warm.close()


@pytest.fixture
def check_kernel(_jido_workers: "Warm") -> Callable[..., "Result"]:
    """Check a kernel against a reference, and fail on a wrong answer or a real slowdown.

    check_kernel(kernel, reference, inputs=[...]) takes a NumPy or PyTorch function or module with
    example inputs. The reference may also be a jido.ops.Operation, a file for --op, or the name of
    a built-in operation. Other keywords are those of jido.run. It returns the result.
    """
    return partial(_check_kernel, _jido_workers)


def _check_kernel(
    warm: "Warm", /, kernel: Any, reference: Any, inputs: Any = None, **options: Any
) -> "Result":
    __tracebackhide__ = True
    import jido
    from jido.analysis.disqualification import why_disqualified
    from jido.kernels.objects import on_pytorch
    from jido.ops import OPERATIONS

    built_in = isinstance(reference, str) and reference in OPERATIONS
    usual: dict[str, Any] = {
        "bench" if built_in else "op": reference,
        "inputs": inputs,
        "save": False,
    }
    if inputs is None:
        usual["dtype"] = None if "dtype" in str(options.get("sweep")) else "fp32"
    examples = inputs() if callable(inputs) else inputs
    is_module = str(reference).endswith(".py") and _is_module_file(str(reference))
    backward = options.get("backward") or "backward" in str(options.get("sweep"))
    if is_module or backward or (inputs is not None and on_pytorch([examples])):
        usual.update(backend="pytorch", dtype=None if is_module or inputs is not None else "fp32")
    else:
        usual["backend"] = "numpy"
    options = {**usual, "fail_on_slower": not options.get("check_only"), **options}
    if options["backend"] == "pytorch":
        options.setdefault("mode", "eager")
    try:
        with warm.in_use():
            result = jido.run(kernel=kernel, **options)
        faults = []
    except jido.GateError as error:
        result, faults = error.result, error.faults
    own = (case for case in result.results if case.backend in result.settings.own_names)
    # What could not be checked must not pass for right.
    unproven = [
        f"{case.case_id} is {case.status}: {case.reason}"
        if case.status != "ok"
        else f"{case.case_id} is disqualified: {why}"
        for case in own
        if (why := why_disqualified(case, result)) or case.status != "ok"
    ]
    if unproven or faults:
        pytest.fail("\n".join(unproven or faults))
    return result


def _is_module_file(path: str) -> bool:
    from jido.config.user_files import parse_op_files

    return any(file.name for file in parse_op_files(path))
