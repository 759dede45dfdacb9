"""Run as a script, since Triton chooses between its interpreter and its compiler on import."""

import itertools
import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

from jido.backends import pytorch
from jido.backends.adapter import Target
from jido.backends.triton_kernels import attention, conv2d, matmul, tuning
from jido.backends.triton_kernels.programs import program
from jido.ops import OPERATIONS, Problem
from jido.ops.check import judge
from jido.ops.draw import draw_trial
from jido.worker.loaded import LoadedCase

MODULES = {"matmul": matmul, "mlp": matmul, "conv2d": conv2d, "attention": attention}
AWKWARD = [
    ("matmul", (131, 70, 259), {}),
    ("matmul", (1, 5, 1), {}),
    ("matmul", (150, 33, 70), {"batch": 2}),
    ("attention", (1, 2, 150, 24), {}),
    ("attention", (1, 2, 150, 16), {"causal": True}),
    ("attention", (2, 4, 140, 8), {"causal": True, "queries": 35, "kv_heads": 2}),
    ("attention", (1, 1, 128, 32), {"causal": True, "queries": 1}),
    ("conv2d", (2, 35, 9, 8, 33, 3), {}),
    ("conv2d", (1, 3, 9, 8, 4, 2), {"stride": 2}),
    ("mlp", (5, 24, 40, 24), {}),
    ("mlp", (5, 24, 40, 17), {}),
]
TYPICAL = [
    ("matmul", (256, 256, 256), {}),
    ("attention", (1, 2, 256, 128), {"causal": True}),
    ("conv2d", (1, 64, 16, 16, 64, 3), {}),
    ("mlp", (64, 64, 128, 64), {}),
]
TARGETS = {"sm_90": GPUTarget("cuda", 90, 32), "gfx942": GPUTarget("hip", "gfx942", 64)}


def load(problem, architecture=None):
    trial = draw_trial(problem)
    adapter = pytorch.Adapter(Target("cpu", 1, None, "eager", architecture=architecture))
    return LoadedCase(adapter, problem, program(problem, None), trial.operands), trial


def interpret():
    """Every tile size, since the tuner may choose any."""
    for (op, shape, params), dtype in itertools.product(AWKWARD, ("fp32", "fp16")):
        module = MODULES[op]
        case, trial = load(Problem(OPERATIONS[op], shape, dtype, params))
        for config in tuning.suited(module.CONFIGS, 4 if dtype == "fp32" else 2):
            module.kernel.configs = [config]
            fault = judge(case.read(case.call()), trial).fault
            yield {"case": f"{op} {shape} {params} {dtype} {config.kwargs}", "fault": fault}


class Compiling:
    """Takes a kernel's place, and compiles it for the arguments of each launch."""

    def __init__(self, kernel, config, target):
        self.kernel, self.config, self.target, self.built = kernel, config, target, []

    def __getitem__(self, grid):
        return self.compile

    def compile(self, *arguments, **constants):
        signature, attributes = {}, {}
        constants.update(self.config.kwargs)
        for position, (name, value) in enumerate(
            zip(self.kernel.arg_names, arguments, strict=False)
        ):
            if value is None or (value == 1 if isinstance(value, int) else False):
                constants[name] = value
                continue
            signature[name] = triton.runtime.jit.mangle_type(value)
            if torch.is_tensor(value) or value % 16 == 0:
                attributes[position,] = [["tt.divisibility", 16]]
        signature = {name: signature.get(name, "constexpr") for name in self.kernel.arg_names}
        source = triton.compiler.ASTSource(self.kernel, signature, constants, attributes)
        options = {"num_warps": self.config.num_warps, "num_stages": self.config.num_stages}
        self.built.append(triton.compile(source, self.target, options))


def compile_for(name):
    for op, shape, params in TYPICAL:
        module, tuned = MODULES[op], MODULES[op].kernel
        for dtype in ("bf16", *["tf32", "fp32", "fp8_e4m3", "fp8_e5m2"] * (op == "matmul")):
            config = tuning.suited(module.CONFIGS, 4 if dtype.endswith("32") else 2)[-2]
            module.kernel = Compiling(tuned.fn, config, TARGETS[name])
            load(Problem(OPERATIONS[op], shape, dtype, params), name)[0].call()
            for built in module.kernel.built:
                text = built.asm["ptx" if name == "sm_90" else "amdgcn"]
                binary = built.asm["cubin" if name == "sm_90" else "hsaco"]
                units = "wgmma" in text or "v_mfma" in text
                yield {"op": op, "dtype": dtype, "bytes": len(binary), "matrix_units": units}
        module.kernel = tuned


def untuned():
    """Which tile sizes a call launches, and what its tuner is like afterwards."""
    tuner, launched = matmul.kernel, []
    tuner.pre_hook = lambda arguments, reset_only=False: launched.append(reset_only)
    with tuning.untuned():
        load(Problem(OPERATIONS["matmul"], (20, 20, 20), "fp16"))[0].call()
    yield {"launches": launched.count(False), "candidates": len(tuner.configs)}
    yield {"kept": len(tuner.cache), "own": "do_bench" in vars(tuner)}


if __name__ == "__main__":
    job = {"interpret": interpret, "untuned": untuned}.get(sys.argv[1])
    print(json.dumps(list(job() if job else compile_for(sys.argv[1]))))
