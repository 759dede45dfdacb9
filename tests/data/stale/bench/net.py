# ruff: noqa
import sys, pathlib, torch

sys.path.insert(0, str(pathlib.Path(__file__).parent.parent / "lib"))  # as pip install -e would
from blocks import Block


class Model(torch.nn.Module):
    def __init__(s):
        super().__init__()
        s.b = Block()

    def forward(s, x):
        return s.b(x)


def get_inputs():
    return [torch.randn(64, 256)]
