"""The Gated GCN behaves like PyG's own layers, on its plain path and on its fused one."""

import copy

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch_geometric.explain import AttentionExplainer, Explainer, GNNExplainer
from torch_geometric.explain.algorithm import GraphMaskExplainer
from torch_geometric.explain.algorithm.utils import clear_masks, set_masks
from torch_geometric.nn import HeteroConv, Sequential, global_mean_pool, to_hetero

from relgraph import InputError
from relgraph.nn import GatedGCN, GatedGCNConv, edge_contrastive_loss, edgewise, laplacian_loss

LABELS = 4
both_layers = pytest.mark.parametrize("layer", [GatedGCNConv, GatedGCN])


@pytest.fixture(params=["plain", "fused"])
def path(request, monkeypatch):
    """Chunks of a few edges send even these small graphs down the fused path."""
    if request.param == "fused":
        monkeypatch.setattr(edgewise, "CPU_CHUNK", 40 // torch.get_num_threads())
        monkeypatch.setattr(edgewise, "DEVICE_CHUNK", 40)


def random_edges(sources, targets, count):
    """Unsorted, with repeats, and with no regard for what a direction means."""
    edge_index = torch.stack([torch.randint(sources, (count,)), torch.randint(targets, (count,))])
    return edge_index, torch.randint(LABELS, (count,)), torch.randint(3, (count,))


def everything(nodes=7, edges=30, graphs=3, dtype=torch.float32):
    """Every positional argument of either layer."""
    x, attr, condition = (
        torch.randn(shape, dtype=dtype, requires_grad=True)
        for shape in ((nodes, 8), (edges, 3), (graphs, 5))
    )
    batch = torch.randint(graphs, (nodes,))
    return x, *random_edges(nodes, nodes, edges), attr, condition, batch


def full(layer):
    return layer(8, 6, LABELS, edge_dim=3, condition_dim=5)


def gradients(out, model, *inputs):
    leaves = [*model.parameters(), *(x for x in inputs if x.requires_grad)]
    weights = torch.linspace(-1, 2, out.numel()).view_as(out)
    return torch.autograd.grad((out * weights).sum(), leaves)


def plain_loop(conv, x, edge_index, predicate, direction, attr=None, condition=None, batch=None):
    """The docstring's equation, an edge at a time: the output, and the gates."""
    x_source, x_target = x if isinstance(x, tuple) else (x, x)
    w_a, w_b = conv.lin_subject.weight, conv.lin_object.weight
    target_a = (conv.lin_target_subject or conv.lin_subject).weight
    target_b = (conv.lin_target_object or conv.lin_object).weight
    scores, messages = [], []
    for e, (j, i) in enumerate(edge_index.t().tolist()):
        label = LABELS if direction[e] == 2 else predicate[e]
        if direction[e] == 1:
            inner = target_a @ x_target[i] + w_b @ x_source[j]
        else:
            inner = w_a @ x_source[j] + target_b @ x_target[i]
        inner = inner + conv.lin_label.weight @ conv.label_embedding.weight[label]
        inner = inner + conv.lin_direction.weight @ conv.direction_embedding.weight[direction[e]]
        if attr is not None:
            inner = inner + conv.lin_edge.weight @ attr[e]
        if condition is not None:
            inner = inner + conv.lin_condition.weight @ condition[batch[i]]
        scores.append((conv.lin_gate.weight[0] @ inner.tanh()).exp())
        w_dir = conv.lin_message.weight.chunk(3)[direction[e]]
        messages.append(w_dir @ x_source[j] + conv.label_bias.weight[label])
    scores, targets = torch.stack(scores), edge_index[1]
    gates = torch.stack([scores[e] / scores[targets == i].sum() for e, i in enumerate(targets)])
    gated = gates[:, None] * torch.stack(messages)
    return torch.stack([gated[targets == i].sum(0).relu() for i in range(len(x_target))]), gates


@pytest.mark.parametrize("seed", range(6))
def test_edge_attr_condition_and_gates_equal_a_plain_loop(path, seed):
    torch.manual_seed(seed)
    nodes, edges = torch.randint(1, 30, (2,)).tolist()
    inputs, conv = everything(nodes, edges + 7, dtype=torch.float64), full(GatedGCNConv).double()
    out, (edge_index, gates) = conv(*inputs, return_attention_weights=True)
    ours, plain = (out, gates[:, 0]), plain_loop(conv, *inputs)
    assert edge_index is inputs[1]
    torch.testing.assert_close(ours, plain)
    flat = [torch.cat([out.flatten(), gates]) for out, gates in (ours, plain)]
    torch.testing.assert_close(*(gradients(y, conv, *inputs) for y in flat))


def test_the_stack_returns_each_layers_gates(path):
    stack, (x, *edges) = full(GatedGCN), everything()
    out, (_, gates) = stack(x, *edges, return_attention_weights=True)
    torch.testing.assert_close(out, stack(x, *edges))
    x = stack.project(x)
    for conv, norm, ours in zip(stack.convs, stack.norms, gates.t(), strict=True):
        update, plain = plain_loop(conv, x, *edges)
        torch.testing.assert_close(ours, plain)
        x = norm(x + update)


def test_short_forms_of_the_arguments(path):
    conv, x = GatedGCNConv(8, 6, LABELS, edge_dim=1, condition_dim=5), torch.randn(7, 8)
    edge_index, attr, condition = random_edges(7, 7, 20)[0], torch.rand(20), torch.randn(5)
    zeros = torch.zeros(20, dtype=torch.long)
    plain, _ = plain_loop(conv, x, edge_index, zeros, zeros, attr[:, None], condition[None], zeros)
    torch.testing.assert_close(conv(x, edge_index, edge_attr=attr, condition=condition), plain)


@pytest.mark.parametrize(
    ("position", "value", "message"),
    [
        (2, torch.tensor([0]), "30 edges but 1 rows of predicate"),
        (4, torch.randn(1, 3), "30 edges but 1 rows of edge_attr"),
        (4, None, "edge_dim"),
        (5, None, "condition_dim"),
        (6, None, "pass batch"),
    ],
)
def test_missing_or_misshapen_inputs_are_named(position, value, message):
    inputs = list(everything())
    inputs[position] = value
    with pytest.raises(InputError, match=message):
        full(GatedGCN)(*inputs)


def test_inputs_that_the_layer_was_not_built_for_are_refused():
    with pytest.raises(InputError, match="edge_dim"):
        GatedGCN(8, 6, LABELS)(*everything()[:5])


@pytest.mark.parametrize(
    ("predicate", "direction", "source"), [(LABELS + 1, 0, 0), (-1, 1, 0), (0, 3, 0), (0, 0, 7)]
)
def test_an_index_out_of_range_never_reads_another_row(path, predicate, direction, source):
    edges = random_edges(7, 7, 20)
    edges[0][0, 0], edges[1][0], edges[2][0] = source, predicate, direction
    with pytest.raises((IndexError, RuntimeError), match=r"(?i)index"):
        GatedGCNConv(8, 6, LABELS)(torch.randn(7, 8), *edges)


@both_layers
def test_lazy_sizes(path, layer):
    inputs = everything()
    lazy, loaded = (layer(-1, 6, LABELS, edge_dim=-1, condition_dim=-1) for _ in range(2))
    lazy.reset_parameters()
    out, sized = lazy(*inputs), full(layer)
    for model in (sized, loaded):
        model.load_state_dict(lazy.state_dict())
        torch.testing.assert_close(model(*inputs), out)


def test_reset_parameters_reaches_the_optional_weights():
    conv = GatedGCNConv((8, 3), 6, LABELS, edge_dim=3, condition_dim=5)
    for parameter in conv.parameters():
        parameter.data.fill_(7)
    conv.reset_parameters()
    assert not any((parameter == 7).any() for parameter in conv.parameters())


@pytest.mark.parametrize(("channels", "width"), [(8, 8), ((8, 3), 3), ((-1, -1), 3)])
def test_bipartite(path, channels, width):
    conv, edges = GatedGCNConv(channels, 6, LABELS), random_edges(7, 4, 20)
    x = torch.randn(7, 8, requires_grad=True), torch.randn(5, width, requires_grad=True)
    ours, plain = conv(x, *edges), plain_loop(conv, x, *edges)[0]
    torch.testing.assert_close(ours, plain)
    torch.testing.assert_close(*(gradients(y, conv, *x) for y in (ours, plain)))
    blank = plain_loop(conv, (x[0], 0 * x[1]), *edges)[0]
    torch.testing.assert_close(conv((x[0], None), *edges, size=(7, 5)), blank)


def test_inside_sequential():
    conv, stack = GatedGCNConv(-1, 6, LABELS), GatedGCN(6, 4, LABELS)
    signature = "x, edge_index, predicate, direction"
    layers = [(conv, f"{signature} -> x"), nn.Tanh(), (stack, f"{signature} -> x")]
    model = Sequential(f"{signature}, batch", [*layers, (global_mean_pool, "x, batch -> x")])
    x, edges = torch.randn(7, 8), random_edges(7, 7, 20)
    out = model(x, *edges, torch.zeros(7, dtype=torch.long))
    torch.testing.assert_close(out[0], stack(conv(x, *edges).tanh(), *edges).mean(0))


def test_inside_hetero_conv(path):
    within, across = ("box", "to", "box"), ("word", "names", "box")
    convs = {
        within: GatedGCNConv(-1, 6, LABELS, condition_dim=5),
        across: GatedGCNConv((-1, -1), 6, LABELS, condition_dim=5),
    }
    x, question = {"box": torch.randn(7, 8), "word": torch.randn(4, 3)}, torch.randn(2, 5)
    batch = {"box": torch.arange(7) // 4, "word": torch.arange(4) // 2}
    edges = {within: random_edges(7, 7, 20), across: random_edges(4, 7, 15)}
    with pytest.warns(UserWarning, match="word"):  # nothing points at the words
        model = HeteroConv(convs)
    by_argument = [{kind: edges[kind][i] for kind in edges} for i in range(3)]
    out = model(x, *by_argument, condition_dict=dict.fromkeys(edges, question), batch_dict=batch)
    plain = sum(
        plain_loop(conv, (x[kind[0]], x["box"]), *edges[kind], None, question, batch["box"])[0]
        for kind, conv in convs.items()
    )
    torch.testing.assert_close(out["box"], plain)


def explainer(model, algorithm):
    config = {"mode": "regression", "task_level": "node", "return_type": "raw"}
    return Explainer(model, algorithm, "model", config, edge_mask_type="object")


def test_an_edge_mask_scales_its_own_message(path):
    conv, x, edges = GatedGCNConv(8, 6, LABELS), torch.randn(7, 8), random_edges(7, 7, 20)
    out, scale = conv(x, *edges), torch.rand(7)
    set_masks(conv, scale[edges[0][1]], edges[0], apply_sigmoid=False)
    torch.testing.assert_close(conv(x, *edges), scale[:, None] * out)
    clear_masks(conv)
    torch.testing.assert_close(conv(x, *edges), out)


@pytest.mark.parametrize(("layers", "reaching"), [(1, [0]), (2, [0, 1])])
def test_gnn_explainer_finds_the_edges_that_reach_a_node(path, layers, reaching):
    chain = torch.stack([torch.arange(1, 12), torch.arange(11)])  # 11 -> 10 -> ... -> 0
    explain = explainer(GatedGCN(8, 6, LABELS, layers), GNNExplainer(epochs=3))
    found = explain(torch.randn(12, 8), chain, predicate=torch.randint(LABELS, (11,)), index=0)
    assert found.edge_mask.nonzero()[:, 0].tolist() == reaching


@pytest.mark.parametrize("flow", ["source_to_target", "target_to_source"])
def test_graphmask_sees_each_edges_ends_and_gives_a_mask(path, flow):
    stack, x, edges = GatedGCN(8, 6, LABELS, flow=flow), torch.randn(7, 8), random_edges(7, 7, 20)
    task = {"mode": "multiclass_classification", "task_level": "node", "return_type": "raw"}
    method = GraphMaskExplainer(2, epochs=2, log=False)
    explain = Explainer(stack, method, "model", task, "attributes", "object")
    found = explain(x, edges[0], predicate=edges[1], direction=edges[2], index=0)
    assert found.edge_mask.shape == (20,) and found.edge_mask.isfinite().all()

    conv, rows = stack.convs[0], torch.randn(7, 6)
    conv(rows, *edges)
    source, target = edges[0] if flow == "source_to_target" else edges[0].flip(0)
    assert conv.latest_source_embeddings.equal(rows[source])
    assert conv.latest_target_embeddings.equal(rows[target])


def test_attention_explainer_reads_the_gates(path):
    stack, x, edges = GatedGCN(8, 6, LABELS), torch.randn(7, 8), random_edges(7, 7, 20)
    explain = explainer(stack, AttentionExplainer(reduce="max"))
    found = explain(x, edges[0], predicate=edges[1], direction=edges[2])
    _, (_, gates) = stack(x, *edges, return_attention_weights=True)
    torch.testing.assert_close(found.edge_mask, gates.amax(1))


@pytest.mark.slow
@pytest.mark.parametrize("path", ["fused"], indirect=True)
def test_compiles_to_one_graph_for_all_sizes(path):
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    stack = full(GatedGCN)
    compiled = torch.compile(stack, dynamic=True, fullgraph=True, backend=backend)
    for sizes in ((17, 30, 11), (11, 9, 4), (40, 300, 2)):
        inputs = everything(*sizes)
        ours, eager = (model(*inputs, return_attention_weights=True) for model in (compiled, stack))
        torch.testing.assert_close(ours, eager)
        torch.testing.assert_close(*(gradients(y[0], stack, *inputs) for y in (ours, eager)))
    assert len(graphs) == 1


def test_bipartite_input_compiles():
    conv, edges = GatedGCNConv((8, 3), 6, LABELS), random_edges(7, 5, 20)
    x = torch.randn(7, 8), torch.randn(5, 3)
    compiled = torch.compile(conv, dynamic=True, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(x, *edges), conv(x, *edges))


@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16])
def test_bf16(path, weights):
    stack, inputs = full(GatedGCN), everything(edges=600)
    exact, low = stack(*inputs), copy.deepcopy(stack).to(weights)
    with torch.autocast("cpu", torch.bfloat16):
        out, (edge_index, gates) = low(*inputs, return_attention_weights=True)
    torch.testing.assert_close(out.float(), exact, atol=0.06, rtol=0)
    assert not torch.equal(out.float(), exact)
    torch.testing.assert_close(
        torch.zeros(7, 2).index_add(0, edge_index[1], gates), torch.ones(7, 2)
    )
    ours, wanted = (
        torch.cat([g.flatten().float() for g in gradients(y, model, *inputs)])
        for y, model in ((out, low), (exact, stack))
    )
    assert (ours - wanted).norm() < 0.05 * wanted.norm()


def test_second_derivatives_without_fusing(path):
    conv, edges = GatedGCNConv(2, 6, LABELS).double(), random_edges(3, 3, 12)
    conv.fuse = False
    x = torch.randn(3, 2, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(lambda x: conv(x, *edges), x)


class Watch(TorchDispatchMode):
    """Note the largest tensor made, and the devices of all but scalars."""

    def __init__(self):
        super().__init__()
        self.largest, self.devices = 0, set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **(kwargs or {}))
        for x in tree_leaves((args, kwargs, out)):
            if isinstance(x, torch.Tensor) and x.dim():
                self.largest = max(self.largest, x.numel())
                self.devices.add(x.device.type)
        return out


@pytest.mark.parametrize(("nodes", "edges"), [(50, 200), (10_000, 800_000)])
def test_a_step_reads_nothing_back_and_stays_small(nodes, edges):
    """Meta tensors have no values, so anything that would wait for a GPU fails here."""
    with torch.device("meta"):
        stack = GatedGCN(8, 512, LABELS, num_layers=1, edge_dim=3, condition_dim=5)
        inputs = everything(nodes, edges)
    with Watch() as watch:
        x = stack(*inputs)
        (laplacian_loss(x, inputs[1]) + edge_contrastive_loss(x, inputs[1])).backward()
    assert all(parameter.grad.is_meta for parameter in stack.parameters())
    assert watch.devices == {"meta"}
    assert watch.largest <= edgewise.DEVICE_CHUNK  # [E, d] is 12 chunks, and [N, N] 3


def test_nothing_as_large_as_the_messages_is_kept_for_backward(monkeypatch):
    monkeypatch.setattr(edgewise, "CPU_CHUNK", 2**15 // torch.get_num_threads())
    stack, edges, kept = GatedGCN(8, 128, LABELS), random_edges(20, 20, 5000), {}

    def keep(x):
        kept[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
        x = stack(torch.randn(20, 8), *edges)
        loss = laplacian_loss(x, edges[0]) + edge_contrastive_loss(x, edges[0])
    assert loss.isfinite()
    assert sum(kept.values()) < 5000 * 128 * 4


def test_to_hetero_gives_each_edge_type_its_own_labels(path):
    kinds = [("box", "to", "box"), ("word", "names", "box"), ("box", "has", "word")]
    x, question = {"box": torch.randn(7, 8), "word": torch.randn(4, 3)}, torch.randn(2, 5)
    batch = {"box": torch.arange(7) // 4, "word": torch.arange(4) // 2}
    edges = {kind: random_edges(len(x[kind[0]]), len(x[kind[2]]), 15) for kind in kinds}
    model = to_hetero(GatedGCN(-1, 6, LABELS, 1, condition_dim=5), (list(x), kinds))
    inputs = [{kind: edges[kind][i] for kind in kinds} for i in range(3)]
    out = model(x, *inputs, condition=dict.fromkeys(kinds, question), batch=batch)
    h = {name: model.project[name](rows) for name, rows in x.items()}
    for name in x:
        found = [
            plain_loop(
                model.convs[0]["__".join(kind)],
                *((h[kind[0]], h[name]), *edges[kind], None, question, batch[name]),
            )[0]
            for kind in kinds
            if kind[2] == name
        ]
        torch.testing.assert_close(out[name], model.norms[0][name](h[name] + sum(found)))
    assert to_hetero(GatedGCN(-1, 6, LABELS), (list(x), kinds))(x, inputs[0]).keys() == x.keys()


@pytest.mark.parametrize("targets", [7, 4])
def test_pygs_keywords_change_the_aggregation_and_the_flow(path, targets):
    x = torch.randn(7, 8), torch.randn(targets, 8)
    (edge_index, *labels), conv = random_edges(7, targets, 30), GatedGCNConv(8, 6, LABELS)
    mean, reverse = (
        GatedGCNConv(8, 6, LABELS, **keywords)
        for keywords in ({"aggr": "mean"}, {"flow": "target_to_source"})
    )
    for layer in (mean, reverse):
        layer.load_state_dict(conv.state_dict())
    plain = plain_loop(conv, x, edge_index, *labels)[0]
    degree = edge_index[1].bincount(minlength=targets).clamp(min=1)
    torch.testing.assert_close(mean(x, edge_index, *labels), plain / degree[:, None])
    torch.testing.assert_close(reverse(x[::-1], edge_index.flip(0), *labels), plain)
    assert GatedGCN(8, 6, LABELS, aggr="max").convs[1].aggr == "max"
    with pytest.raises(InputError, match="decomposed_layers"):
        GatedGCNConv(8, 6, LABELS, decomposed_layers=2)
