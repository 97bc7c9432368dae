import itertools
import random

import pytest
import torch
import torch.nn.functional as F
from torch_geometric.data import Batch

from relgraph import InputError
from relgraph.graph import Names
from relgraph.io.annotations import AnnotatedImage
from relgraph.io.relations import read_relations
from relgraph.nn import Motifs
from relgraph.relations.config import LabelConfig, RelationStageConfig
from relgraph.relations.data import LabelMap, choose_names, load_batch
from relgraph.relations.frequencies import Frequencies
from relgraph.relations.metrics import PredicateRecall
from relgraph.relations.train import RelationObjective

IMAGE = AnnotatedImage(
    "a",
    [(0, 0, 4, 9), (1, 2, 3, 5), (2, 5, 9, 12)],
    ["man", "shirt", "horse"],
    [(0, "wear", 1), (0, "rid", 2), (0, "on", 2), (0, "rid", 2)],
)


def encode(images, config=None):
    config = config or LabelConfig()
    names = choose_names(images, config)
    return names, [graph for _, graph in LabelMap(names, config).encode(images)]


def test_aliases_merge_and_the_rest_is_dropped():
    names, [graph] = encode(
        [IMAGE], LabelConfig({"horse": [], "person": ["Man"]}, {"riding": ["rid"]})
    )
    assert names == Names(("horse", "person"), ("riding",))
    assert graph.label.tolist() == [1, 0]
    assert graph.xyxy[1].tolist() == [2, 5, 9, 12]
    assert graph.edge_index.t().tolist() == [[0, 1], [0, 1]]


@pytest.mark.parametrize(
    ("names", "message"), [({True: []}, "quotes"), ({"a": ["X"], "b": ["x"]}, "two meanings")]
)
def test_unusable_label_lists(names, message):
    with pytest.raises(InputError, match=message):
        LabelConfig(predicates=names)


def test_recall():
    recall = PredicateRecall(4)
    recall.update(torch.tensor([0, 0, 3]), torch.tensor([0, 0, 0]))
    recall.update(torch.tensor([0, 1, 0]), torch.tensor([0, 1, 2]))
    assert recall.result() == pytest.approx({"recall": 4 / 6, "mean_recall": (3 / 4 + 1 + 0) / 3})


def test_frequency_baseline():
    names, [graph] = encode([IMAGE])
    best = Frequencies.count([graph], names).best_predicate(
        graph.label, torch.tensor([[0, 0, 2], [1, 2, 1]])
    )
    assert [names.predicates[p] for p in best] == ["wear", "rid", "rid"]


def test_the_two_terms_add_up_to_cross_entropy_with_a_background_class():
    names, graphs = encode([IMAGE])
    batch, network = load_batch(graphs, 256, [0]), Motifs(3, 3, 8).eval()
    config = RelationStageConfig(unknown_rate=0, jitter=0, mirror_rate=0)
    terms = RelationObjective(network, names.predicates, config)(batch)
    pairs = torch.cat([batch.edge_index, torch.tensor([[1, 1, 2, 2], [0, 2, 0, 1]])], dim=1)
    targets = torch.cat([batch.predicate, torch.full((4,), 3)])
    plain = F.cross_entropy(network(batch.label, batch.xyxy, pairs), targets, reduction="sum")
    torch.testing.assert_close(terms["predicate"].total + terms["background"].total, plain)


def test_images_that_speak_of_left_or_right_are_never_mirrored():
    sided = AnnotatedImage("b", IMAGE.boxes, IMAGE.labels, [(0, "left of", 2)])
    names, graphs = encode([IMAGE, sided])
    config = RelationStageConfig(jitter=0, mirror_rate=1)
    network, seen = Motifs(3, len(names.predicates), 8), []
    network.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[1]))
    RelationObjective(network, names.predicates, config)(load_batch(graphs, 256, [0, 1]))
    assert seen[0][::3].tolist() == [[-4, 0, 0, 9], [0, 0, 4, 9]]


def test_balance_favours_the_rare_predicate(model):
    [graph] = encode([IMAGE])[1]
    model.frequencies.prior = torch.tensor([1e-30, 1])
    graph.label %= 2
    assert model.predict(graph)[0].any()
    model.config.predict.balance = 1
    assert not model.predict(graph)[0].any()


def test_balance_divides_by_frequency_and_keeps_the_chance_of_any_relation(model):
    [graph] = encode([IMAGE])[1]
    model.frequencies.prior = torch.tensor([0.1, 0.9])
    graph.label %= 2
    plain = next(model.probabilities(graph)).tolist()
    model.config.predict.balance = 0.5
    for (rare, common), row in zip(plain, next(model.probabilities(graph)).tolist(), strict=True):
        weights = [rare / 0.1**0.5, common / 0.9**0.5]
        assert row == pytest.approx([(rare + common) * w / sum(weights) for w in weights], rel=1e-3)


def test_the_baseline_counts_unrelated_pairs_too():
    names, [graph] = encode([IMAGE])  # on, rid, wear: 1, 2 and 1 times; 4 unrelated pairs
    shares = Frequencies.count([graph], names).probabilities(graph.label, torch.tensor([[0], [2]]))
    expected = [(own + (overall + 1) / 12) / 4 for own, overall in [(1, 1), (2, 2), (0, 1)]]
    assert shares.tolist() == [pytest.approx(expected)]


def test_sparse_counts_equal_a_plain_loop():
    rng, images = random.Random(0), []
    for number in range(150):
        labels = rng.choices("abcde", k=4)
        triples = [(*rng.sample(range(4), 2), rng.choice("xyz")) for _ in range(3)]
        triples = [(s, p, o) for s, o, p in triples]
        images.append(AnnotatedImage(str(number), [(0, 0, 1, 1)] * 4, labels, triples))
    expected = torch.zeros(7, 7, 4)  # then a class that is new, and "unknown"
    for image in images:
        for s, o in itertools.permutations(range(4), 2):
            ends = ["abcde".index(image.labels[end]) for end in (s, o)]
            said = ["xyz".index(p) for a, p, b in image.triples if (a, b) == (s, o)]
            for predicate in said or [3]:
                expected[*ends, predicate] += 1
    names, graphs = encode(images)
    pairs = torch.cartesian_prod(torch.arange(7), torch.arange(7)).t()
    found = Frequencies.count(graphs, names).counts(torch.tensor([0, 1, 2, 3, 4, 5, -1]), pairs)
    assert found.view(7, 7, 4).equal(expected)


def test_a_crowded_image_gives_a_weighted_sample_of_its_unrelated_pairs():
    crowd = AnnotatedImage("crowd", IMAGE.boxes * 120, IMAGE.labels * 120, IMAGE.triples)
    _, graphs = encode([crowd, IMAGE])
    batch, again, other = (load_batch(graphs, 50, order) for order in ([0, 1], [0, 1], [0]))
    assert batch.unrelated_index.size(1) == 50 + 4
    assert batch.unrelated_weight.sum() == pytest.approx(360 * 359 - 2 + 4)
    assert batch.unrelated_index.equal(again.unrelated_index)
    assert not batch.unrelated_index[:, :50].equal(other.unrelated_index)


def test_too_many_boxes_are_refused():
    crowd = AnnotatedImage("crowd", IMAGE.boxes * 334, IMAGE.labels * 334, IMAGE.triples)
    with pytest.raises(InputError, match="crowd has 1,002 boxes"):
        encode([crowd])


@pytest.mark.slow
@pytest.mark.real_data
def test_frequency_baseline_on_vrd(data):
    names, graphs = encode(read_relations(data / "relations/vrd", "train"))
    pairs = LabelMap(names, LabelConfig()).encode(read_relations(data / "relations/vrd", "test"))
    test = Batch.from_data_list([graph for _, graph in pairs])
    best = Frequencies.count(graphs, names).best_predicate(test.label, test.edge_index)
    assert (best == test.predicate).float().mean() == pytest.approx(0.522, abs=0.005)
