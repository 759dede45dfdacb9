"""The requests of `jido qualify`."""

import gc
from dataclasses import asdict

from torch import distributed

from jido.backends import pytorch, torch_device
from jido.backends.adapter import Target
from jido.ops import OPERATIONS, Problem
from jido.wire import Message
from jido.worker.kernels import KernelServer
from jido.worker.runbook import copies, patterns
from jido.worker.runbook.collectives import Rank, in_nccls_words
from jido.worker.runbook.kernels import Kernel
from jido.worker.runbook.sampling import Measured
from jido.worker.runbook.training import Training


class RunbookServer(KernelServer):
    adapter: pytorch.Adapter

    def open(self, request: Message) -> Message:
        if request.fields["index"]:
            torch_device.choose_device(Target(**request.fields["target"]), request.fields["index"])
        return super().open(request)

    def _kernel(self, request: Message) -> Kernel:
        op, shape, dtype, params = request.fields.pop("problem")
        return Kernel(self.adapter, Problem(OPERATIONS[op], tuple(shape), dtype, params))

    def _give_back(self) -> None:
        accelerator = self.adapter.accelerator
        if accelerator and accelerator.allocator:
            accelerator.allocator.give_back()

    def _reply(self, measured: Measured) -> Message:
        self._give_back()
        return Message("ok", asdict(measured))

    def try_shape(self, request: Message) -> Message:
        return Message("ok", {"call_s": self._kernel(request).quick_s(**request.fields)})

    def compute(self, request: Message) -> Message:
        return self._reply(self._kernel(request).measure(**request.fields))

    def load(self, request: Message) -> Message:
        return self._reply(self._kernel(request).load(**request.fields))

    def stream(self, request: Message) -> Message:
        measure = copies.LOCAL[request.fields.pop("name")]
        return self._reply(measure(self.adapter.device, **request.fields))

    def test_memory(self, request: Message) -> Message:
        self._give_back()
        return self._reply(patterns.memory_test(self.adapter.device, **request.fields))

    def transfer(self, request: Message) -> Message:
        return self._reply(copies.transfer(**request.fields))

    def join(self, request: Message) -> Message:
        self.rank = Rank(self.adapter.device, **request.fields)
        return Message("ok")

    def collective(self, request: Message) -> Message:
        with in_nccls_words():
            return self._reply(self.rank.measure(**request.fields))

    def _training(self, request: Message, rank: int | None = None) -> Training:
        gc.collect()  # An optimizer sits in a cycle, and two models might not fit.
        fields = request.fields
        return Training(self.adapter, fields.pop("shape"), fields.pop("dtype"), rank)

    def gradients(self, request: Message) -> Message:
        return self._reply(self._training(request).gradients())

    def train(self, request: Message) -> Message:
        return self._reply(self._training(request).timed(**request.fields))

    def train_together(self, request: Message) -> Message:
        with in_nccls_words():
            training = self._training(request, distributed.get_rank())
            return self._reply(training.timed(**request.fields, agree=self.rank.slowest))
