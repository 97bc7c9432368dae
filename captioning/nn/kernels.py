"""Dropout and tanh, whose stock CPU kernels take several times longer than they need to."""

from typing import Any

import torch
from torch import Tensor, nn

LEVELS = 2**16
MANY = 2**12  # numbers; for fewer, the extra calls cost more than they save


def eager_on_cpu(x: Tensor) -> bool:
    """Whether ``x`` is a plain CPU tensor, with no compiler, tracer or transform looking on."""
    return (
        not torch.compiler.is_compiling()
        and x.is_cpu
        and not torch.jit.is_tracing()
        and not torch._C._are_functorch_transforms_active()
    )


class Dropout(nn.Dropout):
    """On a CPU, cuts each 64 random bits into four draws. The rate is rounded to 1/65,536."""

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return x
        dropped = round(self.p * LEVELS)
        if not (eager_on_cpu(x) and 0 < dropped < LEVELS and x.numel() >= MANY):
            return super().forward(x)
        bits = torch.empty(-(-x.numel() // 4), dtype=torch.int64).random_(-(2**63), None)
        draws = bits.view(torch.int16)[: x.numel()].view(x.shape)
        keep = draws.ge_(dropped - LEVELS // 2).to(torch.uint8)
        return (x * keep).mul_(LEVELS / (LEVELS - dropped))


def tanh(x: Tensor) -> Tensor:
    """On a CPU in fp32, ``2 sigmoid(2x) - 1``, which is within 2e-7 of it."""
    if eager_on_cpu(x) and x.dtype == torch.float32 and x.numel() >= MANY:
        return _Tanh.apply(x) if x.requires_grad else _tanh(x)
    return x.tanh()


def _tanh(x: Tensor) -> Tensor:
    return (x + x).sigmoid_().mul_(2).sub_(1)


class _Tanh(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor) -> Tensor:
        y = _tanh(x)
        context.save_for_backward(y)
        return y

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return torch.ops.aten.tanh_backward(gradient, *context.saved_tensors)
