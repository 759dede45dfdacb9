"""Empty an NVIDIA GPU's L2 cache, with kernels that also mark each call in CUPTI's records."""

from ctypes import addressof, byref, c_size_t, c_uint64, c_void_p

import numpy as np

from jido.backends.cuda_driver import RawBuffer, call, synchronize
from jido.timing.records import CLOSE, OPEN

_THREADS = 256
_BLOCK_BYTES = 16 * _THREADS
# The driver compiles this for any GPU from Maxwell on. A volatile load is not optimised away.
PTX = f"""
.version 6.0
.target sm_50
.address_size 64

.visible .entry {OPEN}(.param .u64 base)
{{
    .reg .u32 %block, %thread, %index, %word<4>;
    .reg .u64 %start, %address;
    mov.u32 %block, %ctaid.x;
    mov.u32 %thread, %tid.x;
    mad.lo.u32 %index, %block, {_THREADS}, %thread;
    ld.param.u64 %start, [base];
    mad.wide.u32 %address, %index, 16, %start;
    ld.volatile.global.v4.u32 {{%word0, %word1, %word2, %word3}}, [%address];
    ret;
}}

.visible .entry {CLOSE}(.param .u64 base)
{{
    ret;
}}
"""


class CudaCache:
    """Reads a buffer larger than the cache.

    Writing it would leave dirty lines, which the next kernel pays to write back. That is left for
    a driver that cannot compile PTX. With no `flush_bytes`, the cache stays warm.
    """

    def __init__(self, flush_bytes: int) -> None:
        self._blocks = max(flush_bytes // _BLOCK_BYTES, 1)
        self._buffer = RawBuffer((self._blocks * _BLOCK_BYTES,), np.uint8)
        self._pointer = c_uint64(self._buffer.data_ptr())
        self._arguments = (c_void_p * 1)(addressof(self._pointer))
        self._kernels = {OPEN: c_void_p(), CLOSE: c_void_p()}
        self.opened = 0
        self.fault: str | None = None
        """Why its kernels cannot run."""
        try:
            call("cuModuleLoadData", byref(module := c_void_p()), PTX.encode())
            for name, kernel in self._kernels.items():
                call("cuModuleGetFunction", byref(kernel), module, name.encode())
        except RuntimeError as error:
            self.fault = str(error)
        self.state = ("cold" if self.fault else "clean") if flush_bytes else None
        self._resets = bool(flush_bytes)

    def evict(self) -> None:
        """On the default stream, which PyTorch uses and a `CudaQueue` waits for."""
        if not self.fault:
            self._launch(OPEN, self._blocks)
        elif self.state:
            words = c_size_t(self._blocks * _BLOCK_BYTES // 4)
            call("cuMemsetD32Async", self._pointer, 0, words, c_void_p())

    def open(self) -> None:
        synchronize()
        if self._resets:  # Lines that were loaded with `evict_last` outlive any sweep.
            try:
                call("cuCtxResetPersistingL2Cache")
            except RuntimeError:
                self._resets = False  # GPUs before Ampere have no such lines.
        self.evict()
        self.opened += 1
        synchronize()

    def close(self) -> None:
        synchronize()
        if not self.fault:
            self._launch(CLOSE, 1)
            synchronize()

    def _launch(self, name: str, blocks: int) -> None:
        grid, block = (blocks, 1, 1), (_THREADS, 1, 1)
        call("cuLaunchKernel", self._kernels[name], *grid, *block, 0, None, self._arguments, None)
