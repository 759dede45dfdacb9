# ruff: noqa
import torch


class Block(torch.nn.Module):
    def __init__(s):
        super().__init__()
        s.w = torch.nn.Parameter(torch.randn(256, 256) / 16)

    def forward(s, x):
        y = 0
        for i in range(PIECES):  # same answer for any PIECES
            y = y + ((x + i) @ s.w - i * s.w.sum(0)) / PIECES
        return y


PIECES = 16
