"""A decoder of 1.2 billion random weights, on 4 texts of 2,048 tokens, for `jido model --train`.

With fused AdamW in bf16, a plain loop on an H100 trained a decoder of these sizes at 54,400 tokens
a second in 31.8 GiB, and at 64,800 in 26.9 GiB with its blocks compiled.
"""

import torch
from torch import nn
from torch.nn import functional

WIDTH, INNER, LAYERS, HEADS, WORDS = 2048, 8192, 16, 16, 32768
BATCH, LENGTH = 4, 2048


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.attend = nn.Sequential(nn.RMSNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH, bias=False))
        self.widen = nn.Sequential(nn.RMSNorm(WIDTH), nn.Linear(WIDTH, 2 * INNER, bias=False))
        self.mix = nn.Linear(WIDTH, WIDTH, bias=False)
        self.narrow = nn.Linear(INNER, WIDTH, bias=False)

    def forward(self, states):
        heads = self.attend(states).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(*heads, is_causal=True)
        states = states + self.mix(attended.transpose(1, 2).flatten(2))
        gate, values = self.widen(states).chunk(2, -1)
        return states + self.narrow(functional.silu(gate) * values)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.logits = nn.Sequential(
            nn.Embedding(WORDS, WIDTH),
            *(Layer() for _ in range(LAYERS)),
            nn.RMSNorm(WIDTH),
            nn.Linear(WIDTH, WORDS, bias=False),
        )

    def forward(self, ids):
        logits = self.logits(ids[:, :-1]).flatten(0, 1).float()
        return functional.cross_entropy(logits, ids[:, 1:].flatten())


def get_inputs():
    return [torch.randint(WORDS, (BATCH, LENGTH + 1))]
