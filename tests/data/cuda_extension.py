"""A problem in KernelBench's form, and a solution that compiles CUDA as it is imported."""

import torch
from torch.utils.cpp_extension import load_inline

_CUDA = """
__global__ void sum_of_two(const float* x, const float* y, float* z, long count) {
    long at = blockIdx.x * (long)blockDim.x + threadIdx.x;
    if (at < count) z[at] = x[at] + y[at];
}
torch::Tensor add(torch::Tensor x, torch::Tensor y) {
    auto z = torch::empty_like(x);
    sum_of_two<<<(x.numel() + 255) / 256, 256>>>(
        x.data_ptr<float>(), y.data_ptr<float>(), z.data_ptr<float>(), x.numel());
    return z;
}
"""
_built = load_inline("adding", "torch::Tensor add(torch::Tensor, torch::Tensor);", _CUDA, ["add"])


class Model(torch.nn.Module):
    def forward(self, x, y):
        return x + y


class ModelNew(torch.nn.Module):
    def forward(self, x, y):
        return _built.add(x, y)


def get_inputs():
    return [torch.randn(512, 1024), torch.randn(512, 1024)]
