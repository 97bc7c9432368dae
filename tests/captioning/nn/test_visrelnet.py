import pytest
import torch

from captioning.config import ModelConfig
from captioning.data.batch import collate_captions, collate_scenes
from captioning.data.vocabulary import END, START
from captioning.nn.visrelnet import build_model
from captioning.objectives.cross_entropy import CrossEntropy
from relgraph import EDGE

WORDS = 11
CAPTIONS = [
    [[4, 5, END]],
    [[6, END], [7, 8, 9, 10], [5, END]],
    [[4, END]],
    [[9, 9, END], [END]],
    [[8]],
]


@pytest.fixture
def model():
    config = ModelConfig(width=16, feedforward=24, gcn_layers=2, bert_layers=2)
    return build_model(config, channels=8, predicates=4, words=WORDS).eval()


@pytest.fixture
def graphs(random_graph):
    return [random_graph(*size) for size in [(0, 0, 0), (5, 8, 4), (1, 0, 0), (3, 0, 4), (0, 0, 2)]]


def teacher_forced(model, graphs, captions, cells=True):
    batch = collate_captions(collate_scenes(graphs, cells), captions)
    return model.decoder.logits(
        model.decoder(batch.inputs, batch.packing, model.encoder(batch.scenes))
    )


@pytest.mark.parametrize("cells", [True, False])
@pytest.mark.parametrize("turn", range(5))
def test_alone_equals_in_a_batch(model, graphs, cells, turn):
    graphs = graphs[turn:] + graphs[:turn]
    alone = [
        teacher_forced(model, [graph], [[caption]], cells)
        for graph, captions in zip(graphs, CAPTIONS, strict=True)
        for caption in captions
    ]
    torch.testing.assert_close(teacher_forced(model, graphs, CAPTIONS, cells), torch.cat(alone))


def test_cached_equals_uncached_while_beams_are_reordered(model, graphs):
    state = model.decoder.start(model.encoder(collate_scenes(graphs, True)), beams=3)
    history = torch.empty(15, 0, dtype=torch.long)
    last = torch.full((5, 3), START)
    for length in range(1, 6):
        hidden, state = model.decoder.step(last, state)
        captions = torch.cat([history, torch.full((15, 1), END)], dim=1).view(5, 3, -1).tolist()
        uncached = teacher_forced(model, graphs, captions).view(5, 3, length, WORDS)[:, :, -1]
        torch.testing.assert_close(model.decoder.logits(hidden), uncached)
        rows = (3 * torch.arange(5)[:, None] + torch.randint(3, (5, 3))).flatten()
        last = torch.randint(4, WORDS, (5, 3))
        history, state = torch.cat([history[rows], last.view(-1, 1)], dim=1), state.select(rows)


def test_an_edge_label_reaches_only_its_own_ends_in_the_explicit_branch(model, random_graph):
    graphs = [random_graph(2, 0, 2), random_graph(4, 1, 2)]
    before = model.encoder(collate_scenes(graphs, True))
    graphs[1][EDGE].predicate = (graphs[1][EDGE].predicate + 1) % 4
    after = model.encoder(collate_scenes(graphs, True))
    changed = (before.explicit != after.explicit).any(-1).nonzero().tolist()
    assert changed == [[1, 1 + box] for box in sorted(graphs[1][EDGE].edge_index[:, 0].tolist())]
    assert torch.equal(before.implicit, after.implicit)


def test_cross_entropy_equals_a_plain_loop_and_reaches_every_parameter(model, graphs):
    term = CrossEntropy(model, 0.1)(collate_captions(collate_scenes(graphs, True), CAPTIONS))["xe"]
    targets = [token for captions in CAPTIONS for caption in captions for token in caption]
    rows = teacher_forced(model, graphs, CAPTIONS).log_softmax(-1)
    plain = sum(-0.9 * row[y] - 0.1 * row.mean() for row, y in zip(rows, targets, strict=True))
    torch.testing.assert_close(term.total, plain)
    assert term.count == len(targets)
    term.total.backward()
    assert [
        name for name, p in model.named_parameters() if p.grad is None or not p.grad.any()
    ] == []


def test_a_step_runs_on_another_device_without_reading_values(model, graphs):
    """Meta tensors have no values, and most operations refuse to mix them with CPU ones."""
    meta = torch.device("meta")
    batch = collate_captions(collate_scenes(graphs, True), CAPTIONS).to(meta)
    CrossEntropy(model.to(meta).train(), 0.1)(batch)["xe"].total.backward()
    assert all(parameter.grad.is_meta for parameter in model.parameters())
