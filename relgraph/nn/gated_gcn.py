"""A stack of Gated GCN layers."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Proxy
from torch_geometric.nn import Linear
from torch_geometric.nn.inits import reset

from relgraph.errors import InputError
from relgraph.nn.gated_gcn_conv import GatedGCNConv, WithGates, require_features
from relgraph.nn.instruction import Instruction


class GatedGCN(nn.Module):
    r"""Gated GCN layers with residuals, normalisation and dropout (VisRelNet, eq. 7-8).

    .. math::
        v \leftarrow \mathrm{Dropout}(\mathrm{LayerNorm}(v + \mathrm{conv}(v)))

    The input is first projected to ``hidden_channels``, so that the residual fits.

    Args:
        in_channels: The size of each input row, or -1 to take it from the first input.
        hidden_channels: The size of each hidden and output row.
        num_predicates: The number of edge labels.
        num_layers: The number of :class:`GatedGCNConv` layers.
        dropout: The dropout rate.
        instructions: Read ``condition`` as a sentence's words. Each layer attends to them for an
            instruction of its own, which conditions its messages as well as its gates, after
            GraphVQA (Liang et al., 2021). It needs ``condition_dim``, and is not in the paper.
        **kwargs: For each :class:`GatedGCNConv`, such as ``edge_dim``, ``condition_dim`` and
            ``label_dim``.

    Shapes:
        - input: as for :class:`GatedGCNConv`, but ``x`` is one tensor; with ``instructions``,
          ``condition`` is [graphs, words, condition_dim], and ``condition_mask`` [graphs, words]
          is false for padding; without a mask, rows of zeros are padding
        - output: [N, hidden_channels]; with ``return_attention_weights``,
          ``(output, (edge_index, gates [E, num_layers]))``
    """

    def __init__(
        self,
        in_channels: int,
        hidden_channels: int,
        num_predicates: int,
        num_layers: int = 2,
        dropout: float = 0.0,
        *,
        instructions: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__()
        require_features(in_channels)
        if instructions and kwargs.get("condition_dim") is None:
            raise InputError("for instructions, give condition_dim: the size of a word's vector")
        kwargs = {"condition_messages": instructions} | kwargs
        self.project = Linear(in_channels, hidden_channels)
        self.convs = nn.ModuleList(
            GatedGCNConv(hidden_channels, hidden_channels, num_predicates, **kwargs)
            for _ in range(num_layers)
        )
        self.norms = nn.ModuleList(nn.LayerNorm(hidden_channels) for _ in range(num_layers))
        self.dropout = nn.Dropout(dropout)
        self.instructions = nn.ModuleList(
            Instruction(kwargs["condition_dim"], hidden_channels)
            for _ in range(num_layers if instructions else 0)
        )

    def reset_parameters(self) -> None:
        for module in self.children():
            reset(module)

    def forward(
        self,
        x: Tensor,
        edge_index: Tensor,
        predicate: Tensor | None = None,
        direction: Tensor | None = None,
        edge_attr: Tensor | None = None,
        condition: Tensor | None = None,
        batch: Tensor | None = None,
        return_attention_weights: bool | None = None,
        label_attr: Tensor | None = None,
        condition_mask: Tensor | None = None,
    ) -> Tensor | WithGates:
        if isinstance(x, Proxy):  # to_hetero is tracing
            _mark_per_edge_type(predicate=predicate, direction=direction, condition=condition)
            _mark_per_edge_type(label_attr=label_attr, condition_mask=condition_mask)
            return_attention_weights = None
        elif condition_mask is not None and not self.instructions:
            raise InputError("pass condition_mask only if the GCN was built with instructions")
        x = self.project(x)
        gates = [x.new_empty(edge_index.size(1), 0)] if return_attention_weights else []
        for layer, (conv, norm) in enumerate(zip(self.convs, self.norms, strict=True)):
            told = condition
            if self.instructions and condition is not None:
                told = self.instructions[layer](condition, condition_mask)
            edges = (edge_index, predicate, direction, edge_attr, told, batch)
            out = conv(
                x, *edges, return_attention_weights=return_attention_weights, label_attr=label_attr
            )
            if return_attention_weights:
                out, (_, gate) = out
                gates.append(gate)
            x = self.dropout(norm(x + out))
        return (x, (edge_index, torch.cat(gates, dim=1))) if return_attention_weights else x


def _mark_per_edge_type(**inputs: Any) -> None:
    """``to_hetero`` keys an input by edge type only if its node's name has "edge" in it."""
    for name, proxy in inputs.items():
        if isinstance(proxy, Proxy):
            proxy.node.name = f"edge_{name}"
