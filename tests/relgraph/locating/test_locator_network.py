"""The locator's inputs, network, loss and augmentation, on made-up scenes."""

import json
import random
from pathlib import Path

import pytest
import torch
from accelerate.utils import send_to_device

from relgraph import Locator
from relgraph.locating.batches import SPATIAL, Query, collate
from relgraph.locating.examples import (
    Example,
    LocatorObjective,
    load_batch,
    mirrored_text,
    with_absent,
    with_absent_name,
    with_targets,
)
from relgraph.locating.network import LocatorNetwork
from relgraph.locating.scene import load_scene, save_scene


@pytest.fixture
def network():
    return LocatorNetwork(16, 2, 0.5).eval()


@pytest.mark.parametrize("edges", ["all", "graph", "none"])
@pytest.mark.parametrize("seed", range(3))
def test_a_phrase_gets_the_same_logits_alone_as_in_a_batch(network, random_scene, edges, seed):
    torch.manual_seed(seed)
    queries = [
        Query(random_scene(3, 4, 5), ["dog", "the man on the far left in a hat"]),
        Query(random_scene(1), ["a horse"], graph_only=True),
        Query(random_scene(6, 9, 6).unseen(False), ["left dog", "right dog", "it"], True),
    ]
    together = network(collate(queries, edges))
    singles = [query._replace(texts=[text]) for query in queries for text in query.texts]
    for row, query in enumerate(singles):
        [logits], [present] = network(collate([query], edges))
        torch.testing.assert_close(together.logits[row, : len(logits)], logits, atol=1e-4, rtol=0)
        torch.testing.assert_close(together.present[row], present, atol=1e-4, rtol=0)
        assert together.logits[row].softmax(-1)[len(logits) :].sum() == 0


def test_each_setting_has_its_edges(random_scene):
    scene = random_scene(4, 3, 6)
    none, graph, every = (collate([Query(scene, ["a"])], e).links for e in ("none", "graph", "all"))
    assert none.edge_index.tolist() == [list(range(10))] * 2
    assert graph.edge_index[:, 10:].equal(torch.cat([scene.pairs, scene.pairs.flip(0)], 1))
    known = sorted(set(scene.predicates))
    assert [known[n - len(SPATIAL)] for n in graph.label[10:13]] == scene.predicates
    assert len(every.label) > 16 and every.label[16:].max() < len(SPATIAL)


def test_a_spatial_edge_says_where_its_sender_lies(random_scene):
    scene = random_scene(2)._replace(xyxy=torch.tensor([[0, 0, 0.2, 1], [0.7, 0, 0.9, 1]]))
    links = collate([Query(scene, ["a"])], "all").links
    edges = zip(links.edge_index.T[2:].tolist(), links.label[2:], strict=True)
    assert sorted((a, SPATIAL[n], b) for (a, b), n in edges) == [
        (0, "left of", 1),
        (1, "right of", 0),
    ]


def test_the_loss_equals_a_plain_loop(network, random_scene):
    places = torch.tensor([[0, 0, 4, 4], [0, 0, 4, 3], [5, 5, 9, 9], [6, 0, 7, 1]]) / 10
    scene = random_scene(2, 1, 1)._replace(xyxy=places[:3])
    texts, true = ["near", "other", "missed"], places[[0, 2, 3]]
    examples = [with_absent(Example(scene, texts, true, only), ["none"]) for only in (False, True)]
    batch = with_targets(examples, "all")
    logits, present = network(batch[0])
    log_p, first = logits.log_softmax(-1), 1 / (1 + 0.75**4)
    box = -log_p[1, 2] - sum(first * log_p[n, 0] + (1 - first) * log_p[n, 1] for n in (0, 4))
    there = {0: 1, 1: 1, 3: 0, 4: 1, 5: 0, 6: 0, 7: 0}  # a missed thing counts only in a graph
    wrong = -sum((present[n] if is_ else -present[n]).sigmoid().log() for n, is_ in there.items())
    terms = LocatorObjective(network)(batch)
    torch.testing.assert_close([terms["box"].total, terms["present"].total], [box, wrong])
    assert (terms["box"].count, terms["present"].count) == (3, 7)


def test_augmentation_keeps_each_phrase_true(random_scene):
    xyxy = torch.tensor([[0.0, 0.1, 0.3, 0.6], [0.5, 0.2, 0.9, 0.7]])
    example = Example(random_scene(2)._replace(xyxy=xyxy), ["left", "right"], xyxy)
    left_word = collate([Query(example.scene, ["left"])], "none").phrases.sentence[0]
    mirrored = set()
    for _ in range(30):
        inputs, targets = load_batch([[example]], "none", [0])
        left_box = int(inputs.boxes.place[0, :, 2].argmin())
        for sentence, share in zip(inputs.phrases.sentence, targets.share, strict=True):
            assert (share.argmax() == left_box) == sentence.equal(left_word)
        mirrored.add(left_box)
    assert mirrored == {0, 1}


def test_only_the_sides_are_mirrored():
    assert (
        mirrored_text("Leftmost bright light, right of it") == "rightmost bright light, left of it"
    )


def test_an_absent_name_is_none_that_was_seen_or_said(random_scene):
    scene, draw = random_scene(3)._replace(names=["dog", "sofa", "ball"]), random.Random(0)
    example = Example(scene, ["the cat on the left"], scene.xyxy[:1])
    added = [with_absent_name(example, draw) for _ in range(3000)]
    assert all(not e.xyxy[1:].any() and len(e.xyxy) == len(e.texts) for e in added)
    words = {word for e in added for text in e.texts[1:] for word in text.split()}
    assert len(words) > 500 and "left" in words and not words & {"cat", "couch", "sofa", "ball"}


def test_a_scene_is_read_as_it_was_saved(random_scene, tmp_path):
    save_scene(tmp_path / "scene", scene := random_scene(3, 2, 2))
    for saved, read in zip(scene, load_scene(tmp_path / "scene"), strict=True):
        assert saved.equal(read) if torch.is_tensor(saved) else saved == read


def test_a_step_stays_on_its_device_and_reads_no_value_back(network, random_scene):
    scene = random_scene(3, 2, 4)
    batch = with_targets([Example(scene, ["the left dog"], scene.xyxy[:1])], "all")
    terms = LocatorObjective(network).to("meta")(send_to_device(batch, "meta"))
    (terms["box"].total + terms["present"].total).backward()
    assert all(weight.grad.is_meta for weight in network.parameters())


def test_a_stored_locator_means_what_it_did():
    folder = Path(__file__).parents[2] / "fixtures" / "locator"
    expected, locator = json.loads((folder / "expected.json").read_text()), Locator.load(folder)
    query = Query(load_scene(folder / "scene.safetensors"), expected["texts"])
    logits, present = locator.network(collate([query], locator.config.model.edges))
    for found, key in (logits, "logits"), (present, "present"):
        torch.testing.assert_close(found, torch.tensor(expected[key]), atol=2e-3, rtol=0)
