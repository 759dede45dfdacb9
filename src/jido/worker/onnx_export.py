"""The one export of PyTorch modules to ONNX, for kernels and for whole models."""

import io
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from functools import cache
from pathlib import Path
from traceback import walk_tb
from typing import Any
from unittest.mock import patch

import torch

from jido.backends import file_cache
from jido.backends.adapter import Unsupported

FILE_NAME = "model.onnx"
_EXPORTERS = ("torch", "onnx", "onnxscript", "onnx_ir")


def exported(module: Any, inputs: Sequence[Any], cache_folder: Path, **options: Any) -> Path:
    """The module's ONNX file, cached by what was traced. `options` are `torch.onnx.export`'s.

    It raises `Unsupported` if there can be no such file, and OSError if it cannot be written.
    """
    with _explained():
        program = _traced(module.eval(), tuple(inputs), options)
        versions = [getattr(sys.modules.get(name), "__version__", None) for name in _EXPORTERS]
        key = file_cache.digest([versions, options, torch.get_default_dtype(), *_parts(program)])

    @cache
    def converted() -> Any:
        with _explained():
            return torch.onnx.export(program, (), dynamo=True, **options)

    def save(folder: Path) -> None:
        converted().save(folder / FILE_NAME, external_data=True)

    return file_cache.entry(cache_folder, [key], save) / FILE_NAME


class _Traced(BaseException):
    """Leaves the exporter, which catches every `Exception`, with its trace."""


def _traced(module: Any, inputs: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """The exporter's own trace. It has several ways to make one, and a model can tell it is on."""
    trace = torch.export.export

    def trace_and_leave(*arguments: Any, **keywords: Any) -> None:
        raise _Traced(trace(*arguments, **keywords))

    try:
        with patch.object(torch.export, "export", trace_and_leave):
            return torch.onnx.export(module, inputs, dynamo=True, **options).exported_program
    except _Traced as traced:
        return traced.args[0]


def _parts(program: Any) -> Iterator[object]:
    """All that an export follows from: the operators, the shapes, the weights and constants."""

    def graphs() -> list[Any]:
        return [x for x in program.graph_module.modules() if isinstance(x, torch.fx.GraphModule)]

    calls = (node.target for each in graphs() for node in each.graph.nodes)
    if {x.namespace for x in calls if isinstance(x, torch._ops.OpOverload)} - {"aten", "prims"}:
        program = program.run_decompositions()  # A user's own operator hides what it does.
    yield str(program.graph_signature), str(program.range_constraints)
    for each in graphs():
        values = (node.meta.get("val") for node in each.graph.nodes if node.op == "placeholder")
        yield each.code, [(x.shape, x.dtype) if torch.is_tensor(x) else x for x in values]
    held = {**program.state_dict, **program.constants}
    for name, value in (*held.items(), *program.graph_module.named_buffers()):
        yield name, tensor_digest(value) if torch.is_tensor(value) else value


def tensor_digest(tensor: Any) -> str:
    dense = tensor.detach().cpu().to_dense().resolve_conj()
    data = dense.contiguous().view(-1).view(torch.uint8).numpy() if dense.numel() else b""
    return file_cache.digest([tensor.dtype, tensor.shape, memoryview(data)])


@contextmanager
def _explained() -> Iterator[None]:
    try:
        with redirect_stdout(io.StringIO()):
            yield
    except ModuleNotFoundError as error:
        raise Unsupported(
            f"the export to ONNX needs {error.name}: pip install onnxscript"
        ) from error
    except Exception as error:
        if isinstance(deepest := _chain(error)[-1], OSError):  # The machine's fault.
            raise OSError(f"cannot export to ONNX: {deepest}") from error
        raise Unsupported(f"PyTorch cannot export it to ONNX: {_cause(error)}") from error


def _chain(error: BaseException) -> list[BaseException]:
    return [error, *_chain(error.__cause__)] if error.__cause__ else [error]


def _cause(error: BaseException) -> str:
    """The operator that the exporter lacks or, failing that, the deepest error's first line."""
    chain = _chain(error)
    said = " ".join(map(str, reversed(chain)))
    if lacking := re.search(r"No ONNX function found for <OpOverload\(op='([\w.]+)'", said):
        # The exporter names only what it has broken the user's call down to.
        nodes = (frame.f_locals.get("node") for frame, _ in walk_tb(chain[-1].__traceback__))
        calls = (getattr(node, "meta", {}).get("torch_fn") for node in nodes)
        call = next((each[1].rpartition(".")[2] for each in calls if each), None)
        return f"it has no {call} ({lacking[1]})" if call else f"it has no {lacking[1]}"
    first = (str(chain[-1]).strip().splitlines() or [type(chain[-1]).__name__])[0][:200]
    at = re.search(r"target=torch\.ops\.([\w.]+)", said)
    return f"{at[1]}: {first}" if at else first
