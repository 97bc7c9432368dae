"""A linear layer for decoders, which apply the same weights to a few rows at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

FEW_ROWS = 128
LARGE = 2**18  # weights

Tape = list[tuple[Tensor, Tensor]]  # each step's input, and the gradient of its output


class StepLinear(nn.Linear):
    """``nn.Linear``, but faster inside a search and inside :func:`shared_weight_gradients`."""

    _shared: list[Any] | None = None

    def forward(self, x: Tensor) -> Tensor:
        if self._shared is None:
            return linear(x, self.weight, self.bias)
        if not self._shared:
            kind, tape = x.device.type, []
            mixed = kind != "meta" and torch.is_autocast_enabled(kind)
            weight = self.weight.to(torch.get_autocast_dtype(kind)) if mixed else self.weight
            self._shared += [_Collect.apply(weight, tape), tape]
        weight, tape = self._shared
        y = _Step.apply(x.to(weight.dtype), weight, tape)
        return y if self.bias is None else y + self.bias.to(y.dtype)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """For a few rows on a CPU, oneDNN is up to half as fast again as ``F.linear``'s BLAS."""
    if (
        not torch.compiler.is_compiling()
        and not torch.is_grad_enabled()
        and x.is_cpu
        and x.dtype == weight.dtype == torch.float32
        and weight.numel() >= LARGE
        and 0 < x.numel() <= FEW_ROWS * x.size(-1)
        and not torch.is_autocast_enabled("cpu")
        and torch.backends.mkldnn.is_available()
        and torch.backends.mkldnn.enabled
    ):
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return F.linear(x, weight, bias)


@contextmanager
def shared_weight_gradients(module: nn.Module) -> Iterator[None]:
    """Give each layer used here one large product for its weight's gradient.

    Otherwise every step of a recurrence writes a whole gradient, and adds it to the others.
    """
    layers = [m for m in module.modules() if isinstance(m, StepLinear) and torch.is_grad_enabled()]
    try:
        for layer in layers:
            layer._shared = []
        yield
    finally:
        for layer in layers:
            layer._shared = None


class _Step(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, tape: Tape) -> Tensor:
        context.save_for_backward(x, weight)
        context.tape = tape
        return linear(x, weight)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        x, weight = context.saved_tensors
        if context.needs_input_grad[1]:
            context.tape.append((x.detach(), gradient))
        return gradient @ weight if context.needs_input_grad[0] else None, None, None


class _Collect(torch.autograd.Function):
    """Stands between a weight and its steps, so its backward pass comes after all of theirs."""

    @staticmethod
    def forward(context: Any, weight: Tensor, tape: Tape) -> Tensor:
        context.set_materialize_grads(False)
        context.tape = tape
        return weight.view_as(weight)

    @staticmethod
    def backward(context: Any, _: None) -> Any:
        x, gradient = map(torch.cat, zip(*context.tape, strict=True))
        context.tape.clear()
        return gradient.t() @ x, None
