"""The built-in extra losses of VisRelNet's eq. 29: on the graph's nodes, and on DMA's gate."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from captioning.config.model import LOSSES
from captioning.data.batch import CaptionBatch
from captioning.nn.layers.attention import DynamicMixtureAttention
from captioning.nn.model import CaptionModel, Loss, Output
from relgraph.nn import edge_contrastive_loss, laplacian_loss
from relgraph.training.stage import Term


class GraphLoss(Loss):
    """A loss of the explicit branch's nodes along the edges (eq. 9 and 10)."""

    def __init__(self, mean: Callable[[Tensor, Tensor], Tensor]) -> None:
        super().__init__()
        self.mean = mean

    def forward(self, model: CaptionModel, batch: CaptionBatch, output: Output) -> Term | None:
        scenes, branches = batch.scenes, output.memory.branches
        if "explicit" not in branches:
            return None
        nodes, count = scenes.packing.pack(branches["explicit"]), len(scenes.predicate)
        return Term(self.mean(nodes, scenes.pairs) * count, count)


LOSSES.register("lap")(partial(GraphLoss, laplacian_loss))
LOSSES.register("con")(partial(GraphLoss, edge_contrastive_loss))


@LOSSES.register("gate_entropy")
class GateEntropy(Loss):
    """Eq. 22's entropy, as a mean over channels and layers."""

    needs_trace = True

    def forward(self, model: CaptionModel, batch: CaptionBatch, output: Output) -> Term | None:
        if not (output.trace and output.trace.gate_logits):
            return None
        logits = torch.cat(output.trace.gate_logits)
        return Term(_Entropy.apply(logits.float()) / logits.size(1), len(logits))


class _Entropy(torch.autograd.Function):
    """The sum of ``softplus(z) - z sigmoid(z)``. Its slope takes half of autograd's passes."""

    @staticmethod
    def forward(context: Any, z: Tensor) -> Tensor:
        gate = z.sigmoid()
        context.save_for_backward(z, gate)
        return F.softplus(z).addcmul_(z, gate, value=-1).sum()

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> Tensor:
        z, gate = context.saved_tensors
        return gate.addcmul(gate, gate, value=-1).mul_(z).mul_(-gradient)


@LOSSES.register("gate_l2")
class GateNorm(Loss):
    """Eq. 22's squared norm of the gate's matrix, as a sum over layers."""

    def forward(self, model: CaptionModel, batch: CaptionBatch, output: Output) -> Tensor | None:
        layers = (m for m in model.modules() if isinstance(m, DynamicMixtureAttention))
        norms = [layer.gate.weight.square().sum() for layer in layers]
        return torch.stack(norms).sum() if norms else None
