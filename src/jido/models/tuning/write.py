"""`--write`: the chosen form of the model, and a few lines that load it without jido."""

import shutil
import textwrap
from pathlib import Path

import numpy as np

from jido.dtypes import DTYPES
from jido.errors import JidoError, UsageError, failing_to
from jido.harness.session import PathLike
from jido.models.forward import Forward
from jido.models.tuning.job import TuneJob

_LOADER = "load.py"
_MARK = '"""The settings that jido tune chose.'

_HEAD = f'''{_MARK}

load() returns one function for each stream. Call each from a thread of its own, with a dict of
NumPy arrays in the shapes of INPUTS. It returns the list of the model's outputs.
"""

from pathlib import Path

{{imports}}

HERE = Path(__file__).parent
INPUTS = {{inputs!r}}
THREADS, STREAMS = {{threads}}, {{streams}}


def load():
'''
_ONNXRUNTIME = """\
options = ort.SessionOptions()
options.intra_op_num_threads = THREADS

def stream():
    session = ort.InferenceSession(HERE / {file!r}, options, {providers!r})
    return lambda inputs: session.run(None, inputs)

return {streams}
"""
_OPENVINO = """\
core = ov.Core()
model = core.read_model(HERE / {file!r})
used = INPUTS.keys() & {{name for port in model.inputs for name in port.names}}
model.reshape({{name: INPUTS[name][0] for name in used}})
compiled = core.compile_model(model, {device!r}, {config!r})

def stream():
    infer = compiled.create_infer_request().infer
    return lambda inputs: list(infer({{n: inputs[n] for n in used}}, share_inputs=True).values())

return [stream() for _ in range(STREAMS)]
"""
_PYTORCH = """\
dtype, device = torch.{dtype}, {device!r}
{build}
model = model.to(device).eval().requires_grad_(False)
{finish}
def run(inputs):
    torch.set_num_threads(THREADS)
    given = {{name: torch.tensor(inputs[name], device=device) for name in INPUTS}}
    given = {{name: x.to(dtype) if x.is_floating_point() else x for name, x in given.items()}}
    with torch.inference_mode():
        found = model({call})
    found = vars(found) if hasattr(found, "__dataclass_fields__") else found
    outputs = torch.utils._pytree.tree_leaves(found)
    tensors = filter(torch.is_tensor, outputs)
    return [(x.float() if x.is_floating_point() else x).cpu().numpy() for x in tensors]

return [run] * STREAMS
"""
_OF_FILE = """\
def seed(number):
    for set_seed in (torch.manual_seed, numpy.random.seed, random.seed):
        set_seed(number)

sys.path.append({folder!r})
seed(0)
code = runpy.run_path({file!r})
seed(0)
initial = code.get("get_init_inputs", list)()
positional, keywords = initial if list(map(type, initial)) == [list, dict] else (initial, {{}})
model = {made}.to(dtype)"""
_ARGUMENTS = """
seed(1)
example = code["get_inputs"]()
example = example if isinstance(example, (list, tuple)) else [example]

def arguments(tensors):
    left = iter(tensors)
    return torch.utils._pytree.tree_map_only(torch.Tensor, lambda _: next(left), example)
"""
_INT8 = """\
how = {torch.nn.Linear: torch.ao.quantization.per_channel_dynamic_qconfig}
model = torch.ao.quantization.quantize_dynamic(model, how)
"""
_TENSORRT = """\
# Polygraphy, NVIDIA's own front end to TensorRT, moves the arrays to the GPU and back.
profile = trt.Profile()
for name, (shape, _) in INPUTS.items():
    profile.add(name, shape, shape, shape)
network = trt.network_from_onnx_path(str(HERE / {file!r}), strongly_typed=True)
runner = trt.TrtRunner(trt.engine_from_network(network, trt.CreateConfig(profiles=[profile])))
runner.activate()
return [lambda inputs: list(runner.infer(inputs).values())]
"""
_IMPORTS = {
    "onnxruntime": "import onnxruntime as ort",
    "openvino": "import openvino as ov",
    "tensorrt": "from polygraphy.backend import trt",
}
_OPENVINO_DEVICES = {"cpu": "CPU", "xpu": "GPU", "npu": "NPU"}
_TORCH_DEVICES = {"rocm": "cuda", "metal": "mps"}


def check_folder(given: PathLike) -> Path:
    """Before the search, so that its minutes are not lost. Nothing of the user's is replaced."""
    folder = Path(given).expanduser()
    with failing_to(f"write to {folder}", UsageError):
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()):
            raise UsageError(f"{folder} is not empty. Give --write a new folder.")
        (folder / _LOADER).touch()
        (folder / _LOADER).unlink()
    return folder


def write(job: TuneJob, folder: Path) -> Path:
    """Returns the loader's path."""
    chosen = job.chosen
    if chosen is None:
        raise JidoError("--write needs the search itself. Run jido tune again, without --resume.")
    assert isinstance(chosen, Forward)
    who, batch = chosen.engine.who, chosen.original.batch(chosen.point)
    places = zip(batch["names"], batch["places"], strict=True)
    inputs = {name: (shape, np.dtype(dtype).name) for name, (_, shape, dtype) in places}
    with failing_to(f"write to {folder}"):
        imports, body = (_for_pytorch if who.backend == "pytorch" else _for_export)(chosen, folder)
        head = _HEAD.format(
            imports=imports,
            inputs=inputs,
            threads=chosen.engine.threads,
            streams=chosen.streams,
        )
        (folder / _LOADER).write_text(head + textwrap.indent(body, "    "), "utf-8")
    return folder / _LOADER


def _copy(path: Path, names: list[str], folder: Path) -> None:
    for name in names:
        if not (folder / name).resolve().is_relative_to(folder.resolve()):
            raise JidoError(f"{path.name} keeps weights outside its own folder, in {name}.")
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path.parent / name, folder / name)


def _for_export(chosen: Forward, folder: Path) -> tuple[str, str]:
    path, source, who = Path(chosen.path), chosen.original.source, chosen.engine.who
    own = [path.name, *chosen.original.described.get("files", ())]
    _copy(path, own if path == source.path else [x.name for x in path.parent.iterdir()], folder)
    if who.backend == "onnxruntime":
        shared = chosen.engine.threads == 1
        streams = "[stream()] * STREAMS" if shared else "[stream() for _ in range(STREAMS)]"
        providers = (chosen.config or {})["providers"]
        body = _ONNXRUNTIME.format(
            file=path.name, providers=list(map(tuple, providers)), streams=streams
        )
    elif who.backend == "openvino":
        device = _OPENVINO_DEVICES[who.placement.kind]
        body = _OPENVINO.format(file=path.name, device=device, config=chosen.config)
    else:
        body = _TENSORRT.format(file=path.name)
    return _IMPORTS[who.backend], body


def _for_pytorch(chosen: Forward, folder: Path) -> tuple[str, str]:
    """PyTorch runs the model as it was published, so that is what is saved."""
    source, engine, said = chosen.original.source, chosen.engine, chosen.original.described
    imports, call = "import torch", "*given.values()"
    if source.facts.format == "module":
        imports = "import random\nimport runpy\nimport sys\n\nimport numpy\nimport torch"
        made = f"code[{said['member']!r}]" + (
            "(*positional, **keywords)" if said["is_called"] else ""
        )
        build = _OF_FILE.format(folder=str(source.path.parent), file=str(source.path), made=made)
        if said["examples"]:
            build, call = build + _ARGUMENTS, "*arguments(given.values())"
    else:
        (folder / "model").mkdir(exist_ok=True)
        wanted = ("*.json", "*.py", "*.safetensors", "pytorch_model*.bin")
        for file in (each for pattern in wanted for each in source.path.glob(pattern)):
            shutil.copyfile(file, folder / "model" / file.name)
        if source.facts.format == "timm":
            imports = "import timm\nimport torch"
            build = (
                'model = timm.create_model(f"local-dir:{HERE}/model", pretrained=True).to(dtype)'
            )
        else:
            trust = ", trust_remote_code=True" if engine.options.trust_remote_code else ""
            imports = "import torch\nimport transformers"
            call = "**given" + "".join(
                f", {key}={value!r}" for key, value in said["options"].items()
            )
            kind = f"transformers.{said['loader']}"
            build = f'model = {kind}.from_pretrained(HERE / "model", dtype=dtype{trust})'
    finish = _INT8 if engine.dtype == "int8" else ""
    finish += "model = torch.compile(model, dynamic=False)\n" if engine.who.variant else ""
    kind = engine.who.placement.kind
    return imports, _PYTORCH.format(
        dtype=DTYPES["fp32" if engine.dtype == "int8" else engine.dtype].spellings[0],
        device=_TORCH_DEVICES.get(kind, kind),
        build=build,
        finish=finish,
        call=call,
    )
