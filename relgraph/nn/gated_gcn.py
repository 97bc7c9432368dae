"""A stack of Gated GCN layers."""

from torch import Tensor, nn
from torch_geometric.nn import Linear
from torch_geometric.nn.inits import reset

from relgraph.nn.gated_gcn_conv import GatedGCNConv


class GatedGCN(nn.Module):
    r"""Gated GCN layers with residuals, normalisation and dropout (VisRelNet, eq. 7-8).

    .. math::
        v \leftarrow \mathrm{Dropout}(\mathrm{LayerNorm}(v + \mathrm{conv}(v)))

    The input is first projected to ``hidden_channels``, so that the residual fits.

    Args:
        in_channels: The size of each input row.
        hidden_channels: The size of each hidden and output row.
        num_predicates: The number of edge labels.
        num_layers: The number of :class:`GatedGCNConv` layers.
        dropout: The dropout rate.

    Shapes:
        - input: as for :class:`GatedGCNConv`
        - output: [N, hidden_channels]
    """

    def __init__(
        self,
        in_channels: int,
        hidden_channels: int,
        num_predicates: int,
        num_layers: int = 2,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.project = Linear(in_channels, hidden_channels)
        self.convs = nn.ModuleList(
            GatedGCNConv(hidden_channels, hidden_channels, num_predicates)
            for _ in range(num_layers)
        )
        self.norms = nn.ModuleList(nn.LayerNorm(hidden_channels) for _ in range(num_layers))
        self.dropout = nn.Dropout(dropout)

    def reset_parameters(self) -> None:
        for module in self.children():
            reset(module)

    def forward(
        self, x: Tensor, edge_index: Tensor, predicate: Tensor, direction: Tensor
    ) -> Tensor:
        x = self.project(x)
        for conv, norm in zip(self.convs, self.norms, strict=True):
            x = self.dropout(norm(x + conv(x, edge_index, predicate, direction)))
        return x
