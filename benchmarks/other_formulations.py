"""Ways to turn any KernelBench `Model` into a solution that computes it differently."""

import math

import torch
from torch import nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


def _by_channel(values, x):
    return values.reshape(-1, *[1] * (x.ndim - 2))


def _product(a, b):
    """In two halves of the inner axis."""
    half = a.shape[-1] // 2
    return a[..., half:] @ b[..., half:, :] + a[..., :half] @ b[..., :half, :]


def _linear(x, weight, bias=None):
    return _product(x, weight.T) + (0 if bias is None else bias)


def _conv2d(x, weight, bias, stride, padding, dilation, groups):
    """As a product with the unfolded patches."""
    size = weight.shape[2:]
    patches = F.unfold(x, size, dilation, padding, stride).unflatten(1, (groups, -1))
    y = (weight.flatten(1).unflatten(0, (groups, -1)) @ patches).flatten(1, 2)
    rows = (x.shape[2] + 2 * padding[0] - dilation[0] * (size[0] - 1) - 1) // stride[0] + 1
    return (y if bias is None else y + bias[:, None]).unflatten(2, (rows, -1))


def _in_two_parts(convolution):
    """Of its input, which add up to it."""

    def convolve(x, weight, bias, *rest):
        above = convolution(x.clamp(min=0.25), weight, bias, *rest)
        return above + convolution((x - 0.25).clamp(max=0), weight, None, *rest)

    return convolve


def _standardised(x, axes, eps):
    centred = x - x.mean(axes, keepdim=True)
    return centred * (centred.square().mean(axes, keepdim=True) + eps).rsqrt()


def _layer_norm(x, shape, weight=None, bias=None, eps=1e-5):
    y = _standardised(x, tuple(range(-len(shape), 0)), eps)
    return y if weight is None else y * weight + bias


def _group_norm(x, groups, weight=None, bias=None, eps=1e-5):
    y = _standardised(x.reshape(len(x), groups, -1), -1, eps).reshape(x.shape)
    return y if weight is None else y * _by_channel(weight, x) + _by_channel(bias, x)


def _batch_norm(x, mean, variance, weight=None, bias=None, eps=1e-5, **_):
    scale = weight / (variance + eps).sqrt()
    return x * _by_channel(scale, x) + _by_channel(bias - mean * scale, x)


def _softmax(x, dim, **_):
    powers = torch.exp2((x - x.amax(dim, keepdim=True)) * math.log2(math.e))
    return powers * powers.sum(dim, keepdim=True).reciprocal()


def _backwards(reduction):
    return lambda x, *rest, **more: (
        reduction(x, *rest, **more) if rest or more else reduction(x.flatten().flip(0))
    )


_OTHERWISE = {
    torch.matmul: _product,
    torch.bmm: _product,
    F.linear: _linear,
    F.conv2d: _conv2d,
    **{
        each: _in_two_parts(each)
        for each in (F.conv1d, F.conv3d, F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)
    },
    F.layer_norm: _layer_norm,
    F.group_norm: _group_norm,
    F.batch_norm: _batch_norm,
    F.softmax: _softmax,
    torch.softmax: _softmax,
    torch.mean: _backwards(torch.mean),
    torch.sum: _backwards(torch.sum),
    torch.relu: lambda x: torch.where(x > 0, x, 0),
    F.relu: lambda x, **_: torch.where(x > 0, x, 0),
    F.leaky_relu: lambda x, negative_slope=0.01, **_: torch.maximum(x, x * negative_slope),
    F.gelu: lambda x, approximate="none": (
        x * torch.special.ndtr(x) if approximate == "none" else F.gelu(x, approximate=approximate)
    ),
    F.hardswish: lambda x, **_: x * (x / 6 + 0.5).clamp(0, 1),
    F.mish: lambda x, **_: x * F.softplus(x).tanh(),
    torch.sigmoid: lambda x: F.logsigmoid(x).exp(),
}


class _Otherwise(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return _OTHERWISE.get(function, function)(*args, **(kwargs or {}))


class _Transposed(nn.Module):
    def __init__(self, linear):
        super().__init__()
        self.columns = linear.weight.detach().T.contiguous()
        self.shift = 0 if linear.bias is None else linear.bias.detach().clone()

    def forward(self, x):
        return x @ self.columns + self.shift


class _Affine(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.scale = norm.weight.detach() / (norm.running_var + norm.eps).sqrt()
        self.shift = norm.bias.detach() - norm.running_mean * self.scale

    def forward(self, x):
        return torch.addcmul(_by_channel(self.shift, x), x, _by_channel(self.scale, x))


def _fold(model):
    """The layers that it replaces are gone afterwards."""
    for parent in list(model.modules()):
        if isinstance(parent, nn.TransformerEncoderLayer):
            continue  # It reads its layers' weights itself.
        for name, layer in list(parent.named_children()):
            if type(layer) is nn.Linear:
                setattr(parent, name, _Transposed(layer))
            elif isinstance(layer, _BATCH_NORMS):
                setattr(parent, name, _Affine(layer))
            elif isinstance(layer, nn.Conv2d):
                layer.weight.data = layer.weight.data.contiguous(memory_format=torch.channels_last)


def same(model):
    return model


def rewritten(model):
    """Its operators are written out in other ways, which round differently."""

    class Rewritten(model):
        def forward(self, *inputs):
            with _Otherwise():
                return super().forward(*inputs)

    return Rewritten


def folded(model):
    """Its constructor folds and repacks the weights."""

    class Folded(model):
        def __init__(self, *arguments, **keywords):
            super().__init__(*arguments, **keywords)
            _fold(self)

    return Folded


def folded_late(model):
    """Its first call folds and repacks the weights."""

    class FoldedLate(model):
        is_folded = False

        def forward(self, *inputs):
            if not self.is_folded:
                _fold(self)
                self.is_folded = True
            return super().forward(*inputs)

    return FoldedLate
