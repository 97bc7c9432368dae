"""One Gated GCN layer."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch_geometric.nn import Linear, MessagePassing
from torch_geometric.nn.inits import reset
from torch_geometric.typing import OptTensor
from torch_geometric.utils import softmax

from relgraph.errors import InputError
from relgraph.graph import Direction
from relgraph.nn.edgewise import Lookup, tanh_scores, weighted_sums, widen, worth_chunking

# Plain integers, which torch.compile and every device compare with a tensor at no cost.
BACKWARD, SELF, DIRECTIONS = int(Direction.BACKWARD), int(Direction.SELF), len(Direction)

# PyG's private tables of hooks. Without one of them, the layer passes plain messages.
HOOK_TABLES = tuple(
    f"_{step}_forward_{when}hooks"
    for step in ("propagate", "message", "aggregate")
    for when in ("pre_", "")
)

WithGates = tuple[Tensor, tuple[Tensor, Tensor]]


class GatedGCNConv(MessagePassing):
    r"""The direction- and label-aware gated graph convolution of VisRelNet (eq. 3-6).

    .. math::
        v_i' = \mathrm{ReLU}\Big(\sum_{j \to i} g_{ij} (W_{dir} v_j + b_{lab})\Big), \quad
        g_{ij} = \mathrm{softmax}_j \; w_g^\top
            \tanh(W_a v_{sub} + W_b v_{obj} + U_r r + U_d d + U_e e_{ij} + U_c c)

    Forward messages go from subject to object and backward ones the other way, but the gate always
    sees (subject, object). Self-loops have a label of their own, whatever ``predicate`` holds for
    them. The softmax runs over each node's incoming edges. The layer adds no edges: see
    :class:`relgraph.AddDirections`. The edge features :math:`e` and the condition :math:`c` are
    optional, and not in the paper. With ``condition_messages``, the condition also scales and
    shifts each message :math:`m`, to :math:`(1 + U_s c) \odot m + U_t c`; with another aggregation
    than the sum, it does that to their aggregate.

    On large graphs the layer keeps no ``[E, out_channels]`` tensor. It passes plain messages, with
    the same result, under an ``Explainer``, ``torch.compile`` or a message-passing hook, and if you
    set ``conv.fuse = False``, which second derivatives and ``torch.func`` need.

    Args:
        in_channels: The size of each input row, or -1 to take it from the first input. A pair
            gives the sources and targets of a bipartite graph their own sizes and gate weights.
        out_channels: The size of each output row.
        num_predicates: The number of edge labels, without the self-loops' own.
        edge_dim: The size of ``edge_attr``'s rows, or -1, if the gate is to see them.
        condition_dim: The size of ``condition``'s rows, or -1, if the gate is to see them.
        condition_messages: Let the condition reach the messages as well as the gate.
        label_dim: The size of ``label_attr``'s rows, or -1, if labels come as vectors, such as
            their words' embeddings. ``predicate`` then numbers those rows, and ``num_predicates``
            must be 0.
        **kwargs: For :class:`torch_geometric.nn.conv.MessagePassing`, such as ``aggr`` and
            ``flow``. Any aggregation but the sum passes plain messages.

    Shapes:
        - input: ``x`` [N, in_channels], or a pair ([N_source, *], [N, *] or ``None``);
          ``edge_index`` [2, E] (source, target); ``predicate`` [E] (default 0); ``direction`` [E]
          (0 forward, the default; 1 backward; 2 self); ``edge_attr`` [E, edge_dim]; ``condition``
          [graphs, condition_dim]; ``batch`` [N], each target's graph, if there are several;
          ``size`` (N_source, N), if the targets have no features;
          ``label_attr`` [labels, label_dim]
        - output: [N, out_channels]; with ``return_attention_weights``,
          ``(output, (edge_index, gates [E, 1]))``
    """

    def __init__(
        self,
        in_channels: int | tuple[int, int],
        out_channels: int,
        num_predicates: int,
        *,
        edge_dim: int | None = None,
        condition_dim: int | None = None,
        condition_messages: bool = False,
        label_dim: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{"aggr": "add"} | kwargs)
        if self.decomposed_layers != 1:
            raise InputError(
                "GatedGCNConv takes no decomposed_layers; it works in chunks by itself"
            )
        if label_dim is not None and num_predicates:
            raise InputError("with label_dim the layer has no table, so num_predicates must be 0")
        if condition_messages and condition_dim is None:
            raise InputError("a condition can reach the messages only if you give condition_dim")
        self.in_channels = in_channels
        self.out_channels = out_channels
        self.num_predicates = num_predicates
        self.fuse = True
        source, target = (in_channels, None) if isinstance(in_channels, int) else in_channels
        require_features(source)

        def optional(channels: int | None) -> Linear | None:
            return None if channels is None else Linear(channels, out_channels, bias=False)

        self.lin_message = Linear(source, DIRECTIONS * out_channels, bias=False)  # W_dir
        self.label_bias = nn.Embedding(num_predicates + 1, out_channels)  # b_lab
        self.lin_subject = Linear(source, out_channels, bias=False)  # W_a
        self.lin_object = Linear(source, out_channels, bias=False)  # W_b
        self.label_embedding = nn.Embedding(num_predicates + 1, out_channels)  # E_rel
        self.direction_embedding = nn.Embedding(DIRECTIONS, out_channels)  # E_dir
        self.lin_label = Linear(out_channels, out_channels, bias=False)  # U_r
        self.lin_direction = Linear(out_channels, out_channels, bias=False)  # U_d
        self.lin_gate = Linear(out_channels, 1, bias=False)  # w_g
        self.lin_target_subject = optional(target)  # W_a and W_b for targets of another size
        self.lin_target_object = optional(target)
        self.lin_edge = optional(edge_dim)  # U_e
        self.lin_condition = optional(condition_dim)  # U_c
        self.lin_message_scale = optional(condition_dim if condition_messages else None)  # U_s
        self.lin_message_shift = optional(condition_dim if condition_messages else None)  # U_t
        self.lin_label_bias = optional(label_dim)  # b_lab and E_rel, for labels that are vectors
        self.lin_label_embedding = optional(label_dim)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for module in self.children():
            reset(module)
        nn.init.normal_(self.label_bias.weight, std=0.3)  # about the size of W_dir v at the start

    def forward(
        self,
        x: Tensor | tuple[Tensor, Tensor | None],
        edge_index: Tensor,
        predicate: Tensor | None = None,
        direction: Tensor | None = None,
        edge_attr: Tensor | None = None,
        condition: Tensor | None = None,
        batch: Tensor | tuple[Tensor | None, Tensor] | None = None,
        size: tuple[int, int] | None = None,
        return_attention_weights: bool | None = None,
        label_attr: Tensor | None = None,
    ) -> Tensor | WithGates:
        source, target = edge_index[0], edge_index[1]
        if reverse := self.flow == "target_to_source":  # then a pair holds the targets first
            source, target = target, source
            x, batch, size = (p[::-1] if isinstance(p, tuple) else p for p in (x, batch, size))  # type: ignore[assignment]
        predicate = torch.zeros_like(source) if predicate is None else predicate
        direction = torch.zeros_like(source) if direction is None else direction
        self._check(source.size(0), predicate, direction, edge_attr, condition)
        biases, labels = self._label_tables(label_attr)
        label = predicate.masked_fill(direction == SELF, labels.size(0) - 1)
        x_source, x_target = (x, x) if isinstance(x, Tensor) else x
        if x_target is None:
            nodes = x_source.size(0) if size is None else size[1]
        else:
            nodes = x_target.size(0)

        # Project once per node and per table row, and only then gather per edge.
        lookups = self._ends(x_source, x_target, nodes, source, target, direction == BACKWARD)
        lookups.append(self._kinds(labels, label, direction))
        if condition is not None:
            condition = condition.reshape(-1, condition.size(-1))
            graph = _graph_of_each(nodes, condition, batch)
            lookups.append(self._conditions(condition, graph, target))
        values = self.lin_message(x_source).view(-1, self.out_channels)  # per node and direction
        route = source * DIRECTIONS + direction
        fuse = self._may_fuse() and worth_chunking(source.size(0), values)
        alpha = softmax(self._scores(lookups, edge_attr, fuse), target, num_nodes=nodes)  # [E, 1]

        if fuse:
            messages = [(values, route), (biases, label)]
            out = weighted_sums(messages, alpha[:, 0], target, nodes)
        else:
            routes, shape = torch.stack([route, target]), (values.size(0), nodes)
            ends = _rows_by_route(x_source, x_target, nodes) if self.explain else None
            if reverse:
                routes, shape, ends = routes.flip(0), shape[::-1], ends and ends[::-1]
            out = self.propagate(
                routes, x=ends, value=values, label=label, biases=biases, alpha=alpha, size=shape
            )
        if self.lin_message_scale is not None and self.lin_message_shift is not None:
            # A node's messages share one condition, and their gates sum to 1 if it has any.
            reached = alpha.new_zeros(nodes, 1).index_fill(0, target, 1)
            scale = self.lin_message_scale(condition).index_select(0, graph)
            shift = self.lin_message_shift(condition).index_select(0, graph)
            out = out * (1 + scale) + reached * shift
        out = out.relu().to(self.label_bias.weight.dtype)
        return (out, (edge_index, alpha)) if return_attention_weights else out

    def propagate(self, edge_index: Tensor, size: Any = None, **kwargs: Any) -> Tensor:
        """PyG's own. Unless a layer defines it, PyG generates a copy, and leaves that in /tmp."""
        return super().propagate(edge_index, size, **kwargs)

    def message(
        self, value_j: Tensor, label: Tensor, alpha: Tensor, biases: OptTensor = None
    ) -> Tensor:
        bias = self.label_bias(label) if biases is None else F.embedding(label, biases)
        return alpha * (value_j + bias)  # AttentionExplainer looks for `alpha`

    def _label_tables(self, label_attr: Tensor | None) -> tuple[Tensor, Tensor]:
        """``b_lab`` and ``E_rel`` for each label, with the self-loops' last."""
        biases, labels = self.label_bias.weight, self.label_embedding.weight
        if (label_attr is None) != (self.lin_label_bias is None):
            raise InputError("pass label_attr if, and only if, the layer was built with label_dim")
        if self.lin_label_bias is None or self.lin_label_embedding is None:
            return biases, labels
        return (
            torch.cat([self.lin_label_bias(label_attr).to(biases.dtype), biases]),
            torch.cat([self.lin_label_embedding(label_attr).to(labels.dtype), labels]),
        )

    def _check(
        self,
        edges: int,
        predicate: Tensor,
        direction: Tensor,
        edge_attr: Tensor | None,
        condition: Tensor | None,
    ) -> None:
        """Refuse what would otherwise be ignored or broadcast without a word."""
        if (edge_attr is None) != (self.lin_edge is None):
            raise InputError("pass edge_attr if, and only if, the layer was built with edge_dim")
        if (condition is None) != (self.lin_condition is None):
            raise InputError(
                "pass condition if, and only if, the layer was built with condition_dim"
            )
        if condition is not None and condition.dim() > 2 and condition.size(1) > 1:
            raise InputError(
                f"condition must have one vector for each graph, not the shape "
                f"{list(condition.shape)}; for words, build a GatedGCN with instructions=True"
            )
        per_edge = {"predicate": predicate, "direction": direction, "edge_attr": edge_attr}
        for name, value in per_edge.items():
            if value is not None and value.size(0) != edges:
                raise InputError(f"there are {edges} edges but {len(value)} rows of {name}")

    def _ends(
        self,
        x_source: Tensor,
        x_target: Tensor | None,
        nodes: int,
        source: Tensor,
        target: Tensor,
        backward: Tensor,
    ) -> list[Lookup]:
        """The gate's terms for the subject and the object."""
        lookups = []
        for lin, lin_target, is_target in (
            (self.lin_subject, self.lin_target_subject, backward),
            (self.lin_object, self.lin_target_object, ~backward),
        ):
            table, start = lin(x_source), 0
            if x_target is not x_source or lin_target is not None:  # its rows follow the sources'
                if x_target is None:
                    rows = table.new_zeros(nodes, self.out_channels)
                else:
                    rows = (lin if lin_target is None else lin_target)(x_target)
                table, start = torch.cat([table, rows]), table.size(0)
            lookups.append((table, torch.where(is_target, start + target, source)))
        return lookups

    def _kinds(self, table: Tensor, label: Tensor, direction: Tensor) -> Lookup:
        """The gate's term for the label and the direction together."""
        labels = self.lin_label(table)
        directions = self.lin_direction(self.direction_embedding.weight)
        starts = torch.arange(DIRECTIONS, device=label.device) * labels.size(0)
        table = (directions[:, None] + labels).flatten(0, 1)
        return table, starts.index_select(0, direction.long()) + label

    def _conditions(self, condition: Tensor, graph: Tensor, target: Tensor) -> Lookup:
        """The gate's term for the condition of each edge's graph."""
        assert self.lin_condition is not None
        return self.lin_condition(condition), graph.index_select(0, target)

    def _scores(self, lookups: list[Lookup], edge_attr: Tensor | None, fuse: bool) -> Tensor:
        """The gates before their softmax, ``[E, 1]``, in at least fp32."""
        attr_table = None
        if edge_attr is not None and self.lin_edge is not None:
            edge_attr = edge_attr[:, None] if edge_attr.dim() == 1 else edge_attr
            eye = torch.eye(edge_attr.size(1), dtype=edge_attr.dtype, device=edge_attr.device)
            attr_table = self.lin_edge(eye)  # U_e transposed; calling it sizes a lazy weight
        if fuse:
            return tanh_scores(lookups, self.lin_gate.weight[0], edge_attr, attr_table)[:, None]
        first, *others = (table.index_select(0, row) for table, row in lookups)
        if edge_attr is not None and attr_table is not None:
            others.append(edge_attr @ attr_table)
        return widen(self.lin_gate(sum(others, first).tanh()))

    def _may_fuse(self) -> bool:
        """Whether nothing is waiting to see or change single messages."""
        hooked = any(getattr(self, name, True) for name in HOOK_TABLES)
        return self.fuse and self.aggr in ("add", "sum") and not (self.explain or hooked)


def require_features(in_channels: int) -> None:
    """Refuse a size of 0, for which PyG leaves a layer's weights as they lay in memory."""
    if in_channels == 0:
        raise InputError(
            "in_channels is 0: these graphs have no features. Make them with their photos, or "
            "describe the boxes by `pos` and by the vectors of their names"
        )


def _graph_of_each(
    nodes: int, condition: Tensor, batch: Tensor | tuple[Tensor | None, Tensor] | None
) -> Tensor:
    """Each target's row of ``condition``."""
    graph = batch if batch is None or isinstance(batch, Tensor) else batch[1]
    if graph is not None:
        return graph
    if condition.size(0) != 1:
        raise InputError(f"condition has {len(condition)} rows: pass batch, each node's graph")
    return condition.new_zeros(nodes, dtype=torch.long)


def _rows_by_route(x_source: Tensor, x_target: Tensor | None, nodes: int) -> tuple[Tensor, Tensor]:
    """The inputs, numbered as the messages' ends are. GraphMask reads them as ``x_j``, ``x_i``."""
    x_target = x_source.new_zeros(nodes, x_source.size(1)) if x_target is None else x_target
    return x_source.repeat_interleave(DIRECTIONS, dim=0), x_target
