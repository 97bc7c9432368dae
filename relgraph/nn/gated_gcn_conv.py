"""One Gated GCN layer."""

import torch
from torch import Tensor, nn
from torch_geometric.nn import Linear, MessagePassing
from torch_geometric.utils import softmax

from relgraph.graph import Direction


class GatedGCNConv(MessagePassing):
    r"""The direction- and label-aware gated graph convolution of VisRelNet (eq. 3-6).

    .. math::
        v_i' = \mathrm{ReLU}\Big(\sum_{j \to i} g_{ij} (W_{dir} v_j + b_{lab})\Big), \quad
        g_{ij} = \mathrm{softmax}_j \; w_g^\top \tanh(W_a v_{sub} + W_b v_{obj} + U_r r + U_d d)

    Forward messages go from subject to object and backward ones the other way, but the gate always
    sees (subject, object). Self-loops have a label of their own, whatever ``predicate`` holds for
    them. The softmax runs over each node's incoming edges. The layer adds no edges: see
    :class:`relgraph.AddDirections`.

    Args:
        in_channels: The size of each input row.
        out_channels: The size of each output row.
        num_predicates: The number of edge labels, without the self-loops' own.

    Shapes:
        - input: ``x`` [N, in_channels], ``edge_index`` [2, E] (source, target), ``predicate`` [E],
          ``direction`` [E] (0 forward, 1 backward, 2 self)
        - output: [N, out_channels]
    """

    def __init__(self, in_channels: int, out_channels: int, num_predicates: int) -> None:
        super().__init__(aggr="add")
        self.in_channels = in_channels
        self.out_channels = out_channels
        self.num_predicates = num_predicates
        self.lin_message = Linear(in_channels, len(Direction) * out_channels, bias=False)  # W_dir
        self.label_bias = nn.Embedding(num_predicates + 1, out_channels)  # b_lab
        self.lin_subject = Linear(in_channels, out_channels, bias=False)  # W_a
        self.lin_object = Linear(in_channels, out_channels, bias=False)  # W_b
        self.label_embedding = nn.Embedding(num_predicates + 1, out_channels)  # E_rel
        self.direction_embedding = nn.Embedding(len(Direction), out_channels)  # E_dir
        self.lin_label = Linear(out_channels, out_channels, bias=False)  # U_r
        self.lin_direction = Linear(out_channels, out_channels, bias=False)  # U_d
        self.lin_gate = Linear(out_channels, 1, bias=False)  # w_g
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for module in self.children():
            module.reset_parameters()
        nn.init.normal_(self.label_bias.weight, std=0.3)  # about the size of W_dir v at the start

    def forward(
        self, x: Tensor, edge_index: Tensor, predicate: Tensor, direction: Tensor
    ) -> Tensor:
        source, target = edge_index[0], edge_index[1]
        label = predicate.masked_fill(direction == Direction.SELF, self.num_predicates)
        backward = direction == Direction.BACKWARD

        # Project once per node and per table row, and only then gather per edge.
        hidden = (
            self.lin_subject(x).index_select(0, torch.where(backward, target, source))
            + self.lin_object(x).index_select(0, torch.where(backward, source, target))
            + self.lin_label(self.label_embedding.weight).index_select(0, label)
            + self.lin_direction(self.direction_embedding.weight).index_select(0, direction)
        )
        gate = softmax(self.lin_gate(hidden.tanh()), target, num_nodes=x.size(0))  # [E, 1]

        values = self.lin_message(x).view(-1, self.out_channels)  # a row per node and direction
        routes = torch.stack([source * len(Direction) + direction, target])
        size = (values.size(0), x.size(0))
        return self.propagate(routes, value=values, label=label, gate=gate, size=size).relu()

    def message(self, value_j: Tensor, label: Tensor, gate: Tensor) -> Tensor:
        return gate * (value_j + self.label_bias(label))
