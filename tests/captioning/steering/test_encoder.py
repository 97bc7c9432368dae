"""The parts that read a graph's words and copy them."""

import math

import pytest
import torch

from captioning.config import ModelConfig
from captioning.data.batch import CaptionBatch, Packing, collate_captions, length_mask
from captioning.data.vocabulary import END, PAD, SLOTS, SPECIAL, Vocabulary
from captioning.nn import CaptionModel
from captioning.nn.encoder import Pointable
from captioning.steering.encoder import KEY_CHANNELS, RULED_OUT, Pointer
from captioning.steering.outline import Outline
from relgraph import EDGE, AddDirections, InputError
from relgraph.nn import GatedGCNConv

VOCABULARY = Vocabulary([*SLOTS, "person", "horse", "dog", "on", "riding", "near"])


def model_of(**changes):
    config = ModelConfig(width=16, feedforward=24, steering=True, **changes)
    return CaptionModel(config, 8, 4, len(VOCABULARY), vocabulary=VOCABULARY).eval()


def logits(model, graphs, outlines=None):
    captions = collate_captions([[[12, 15, 13, END]]] * len(graphs))
    scenes = model.encoder.collate_outlines(outlines, graphs) if outlines else model.collate(graphs)
    batch = CaptionBatch(scenes, captions, torch.arange(len(graphs)))
    return model(batch).logits


def test_the_pointer_equals_a_plain_loop_and_so_do_its_gradients():
    pointer, packing = Pointer(6), Packing.from_mask(length_mask(torch.tensor([[3], [1]])))
    tokens = torch.tensor([[PAD, 13, 5, 13], [PAD, 14, PAD, PAD]])
    leaders = torch.tensor([[0, 1, 2, 1], [0, 1, 0, 0]])
    inputs = [torch.randn(*shape).requires_grad_() for shape in ((4, 16), (4, 6), (2, 4, 128))]
    before, hidden, keys = inputs
    found = pointer(before.clone(), hidden, Pointable(tokens, leaders, keys), packing)

    rows = []
    for row, image in enumerate([0, 0, 0, 1]):
        query = pointer.query(hidden[row])
        for word in range(16):
            slot = len(SPECIAL) <= word < len(SPECIAL) + len(SLOTS)
            odds = torch.tensor(math.exp(RULED_OUT)) if slot else before[row, word].exp()
            for place in range(4):
                if tokens[image, place] == word != PAD:
                    score = query[:-1] @ keys[image, place] / KEY_CHANNELS**0.5 + query[-1]
                    odds = odds + score.exp()
            rows.append(odds.log())
    expected, weights = torch.stack(rows).view(4, 16), torch.randn(4, 16)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    ours, theirs = (torch.autograd.grad((x * weights).sum(), inputs) for x in (found, expected))
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("fused", [False, True])
def test_labels_as_vectors_equal_a_table_of_their_projections(random_graph, monkeypatch, fused):
    monkeypatch.setattr("relgraph.nn.gated_gcn_conv.worth_chunking", lambda *_: fused)
    graph, vectors = AddDirections()(random_graph(5, 9)), torch.randn(4, 3)
    conv, table = GatedGCNConv(8, 6, 0, label_dim=3), GatedGCNConv(8, 6, 4)
    state = conv.state_dict()
    for name in ("label_bias", "label_embedding"):
        rows = vectors @ state.pop(f"lin_{name}.weight").T
        state[f"{name}.weight"] = torch.cat([rows, state[f"{name}.weight"]])
    table.load_state_dict(state)
    edges = graph[EDGE]
    inputs = graph["box"].x.float(), edges.edge_index, edges.predicate, edges.direction
    torch.testing.assert_close(conv(*inputs, label_attr=vectors), table(*inputs))
    for wrong in (lambda: conv(*inputs), lambda: table(*inputs, label_attr=vectors)):
        with pytest.raises(InputError, match="label_attr if, and only if"):
            wrong()
    with pytest.raises(InputError, match="num_predicates must be 0"):
        GatedGCNConv(8, 6, 4, label_dim=3)


@pytest.mark.parametrize("decoder", ["transformer", "lstm", "updown", "aoa"])
@pytest.mark.parametrize("encoder", ["visrelnet", "explicit"])
def test_a_batch_gives_what_each_graph_gives_alone(graphs, encoder, decoder):
    model = model_of(encoder=encoder, decoder=decoder, hidden=24, grounding=True)
    model.encoder.matcher.vectors.uniform_(-0.3, 0.3)
    outlines = [Outline.of_graph(graph) for graph in graphs]
    outlines[1] = outlines[1]._replace(closed=True)
    alone = [logits(model, [graph], [o]) for graph, o in zip(graphs, outlines, strict=True)]
    torch.testing.assert_close(logits(model, graphs, outlines), torch.cat(alone), atol=1e-4, rtol=0)


def test_words_count_and_the_order_of_boxes_does_not(random_graph):
    model, graph = model_of(), random_graph(4, 5, 2)
    before, outline = logits(model, [graph]), Outline.of_graph(graph)
    shuffled = graph.subgraph({"box": torch.tensor([2, 0, 3, 1])})
    torch.testing.assert_close(logits(model, [shuffled]), before, atol=1e-4, rtol=0)
    (obj, *objects), (r, *relations) = outline.objects, outline.relations
    for changed in (
        outline._replace(objects=(obj._replace(name=("near",)), *objects)),
        outline._replace(objects=(obj._replace(attributes=(("near",),)), *objects)),
        outline._replace(relations=(r._replace(predicate=("dog",)), *relations)),
        outline._replace(relations=(r._replace(subject=r.object, object=r.subject), *relations)),
    ):
        assert (logits(model, [graph], [changed]) - before).abs().max() > 1e-3


def test_a_closed_outline_takes_nothing_from_the_photo(random_graph):
    model, graph, other = model_of(), random_graph(3, 2, 2), random_graph(3, 0, 2)
    outline = Outline.of_graph(graph)._replace(closed=True)
    assert torch.equal(logits(model, [graph], [outline]), logits(model, [other], [outline]))
