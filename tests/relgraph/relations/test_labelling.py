import copy
import json
import math

import pytest
import torch

from relgraph import EDGE, InputError, RegionStore, prune_edges
from relgraph.graph import Names, make_graph
from relgraph.graph_rows import graph_to_dict
from relgraph.io.shards import Shard
from relgraph.io.store import add_shard
from relgraph.relations.labellers import label_stored, load_labeller
from relgraph.relations.stores import label_store

RIDER, HORSE, FAR = [10, 0, 30, 40], [0, 25, 40, 65], [80, 80, 90, 90]


def triples(graph):
    edges = zip(graph[EDGE].edge_index.t().tolist(), graph[EDGE].predicate.tolist(), strict=True)
    return sorted((s, graph.names.predicates[p], o) for (s, o), p in edges)


def bare(image_id, boxes):
    xyxy = torch.tensor(boxes, dtype=torch.float32)
    return make_graph(image_id, (100, 100), xyxy, torch.full((len(boxes),), -1), ())


@pytest.fixture
def store(tmp_path):
    graphs = [bare(42, [FAR, HORSE, RIDER]), bare(8, [HORSE, RIDER])]
    add_shard(tmp_path / "store", graphs, ["", ""], {"source": "imported"})
    return tmp_path / "store"


def plain_spatial(a, b):
    shared = math.prod(max(0, min(a[i + 2], b[i + 2]) - max(a[i], b[i])) for i in (0, 1))
    area_a, area_b = ((box[2] - box[0]) * (box[3] - box[1]) for box in (a, b))
    if (shared / area_a > 0.9) != (shared / area_b > 0.9):
        return "inside" if area_a < area_b else "covers"
    if shared / (area_a + area_b - shared) >= 0.5:
        return "overlaps"
    angle = math.atan2(b[1] + b[3] - a[1] - a[3], a[0] + a[2] - b[0] - b[2])
    names = ["right of", "above right of", "above", "above left of", "left of"]
    return [*names, "below left of", "below", "below right of"][round(angle / (math.pi / 4)) % 8]


def test_spatial_equals_a_plain_loop(random_graph):
    spatial = load_labeller("spatial")
    graph = spatial(random_graph(60))
    boxes, pairs = graph["box"].xyxy.tolist(), prune_edges(graph["box"].xyxy).t().tolist()
    assert triples(graph) == sorted((s, plain_spatial(boxes[s], boxes[o]), o) for s, o in pairs)
    assert {name for _, name, _ in triples(graph)} == set(spatial.predicates)
    assert spatial(random_graph(0)).num_edges == 0


@pytest.mark.slow
def test_motifs_needs_classes_and_spatial_does_not(cli, store):
    message = cli("relgraph", "label", store, status=1).err
    assert all(way in message for way in (str(store), "--classes", "spatial", "--edges"))
    assert not (store / "edges").exists()
    with pytest.raises(InputError, match="no classes"):
        load_labeller(None)(RegionStore(store)[0])
    cli("relgraph", "label", store, "--model", "spatial")
    assert triples(RegionStore(store)[0]) == [(0, "below", 1), (1, "above", 0)]


def test_a_stored_set_is_what_its_labeller_gives(tmp_path, random_graph):
    graphs = [random_graph(count, image_id=count) for count in range(5)]
    for graph in graphs:
        graph["box"].score.fill_(1)
    add_shard(tmp_path, graphs, [""] * 5, {})
    labeller = load_labeller(None)
    labelled = label_store(tmp_path, labeller)
    assert labelled.predicates == labeller.predicates
    assert labelled[4].num_edges
    assert list(map(triples, labelled)) == [triples(labeller(graph)) for graph in graphs]


def relations(path, scale=1, predicate="Riding", name="COCO_val2014_000000000042.jpg"):
    boxes = [[11, 1, 20, 40], [0, 25, 40, 40], [50, 0, 9, 9]]
    content = {
        "images": [{"id": 7, "file_name": name, "width": 100 * scale, "height": 100 * scale}],
        "categories": [{"id": 1, "name": "thing"}],
        "rel_categories": [{"id": 1, "name": predicate}],
        "annotations": [
            {"id": n, "image_id": 7, "category_id": 1, "bbox": [scale * v for v in box]}
            for n, box in enumerate(boxes)
        ],
        "rel_annotations": [
            {"image_id": 7, "subject_id": 0, "object_id": n, "predicate_id": 1} for n in (1, 2)
        ],
    }
    path.write_text(json.dumps(content))
    return path


@pytest.mark.parametrize("scale", [1, 4])
def test_own_edges_from_a_relation_file(scale, cli, store, tmp_path):
    printed = cli("relgraph", "label", store, "--edges", relations(tmp_path / "r.json", scale))
    assert "1 of 2 images are annotated; 1 of their 2 relations" in printed.err
    labelled = label_store(store, load_labeller("edges:own"))
    assert list(map(triples, labelled)) == [[], [(2, "riding", 1)]]
    assert labelled.predicates == ("riding",)
    with pytest.raises(InputError, match="came from a file"):
        load_labeller("edges:own")(bare(1, [FAR]))
    with pytest.raises(InputError, match="it has: own"):
        label_store(store, load_labeller("edges:../other"))


def test_own_edges_are_never_replaced_or_empty(cli, store, tmp_path):
    def label(*flags, status, **content):
        path = relations(tmp_path / "r.json", **content)
        return cli("relgraph", "label", store, "--edges", path, *flags, status=status).err

    assert "none of the store's images" in label(name="other.jpg", status=1)
    for name in ("../up", "Spatial", ""):
        assert "cannot name" in label("--name", name, status=1)
    assert not (store / "edges").exists()
    label(status=0)
    label(status=0)
    [file] = store.glob("edges/own/*")
    assert Shard(file).about["source"].startswith("ecfd5d530283")  # as earlier releases wrote it
    assert "another --name" in label(predicate="on", status=1)
    assert RegionStore(store).predicates == ("riding",)


@pytest.mark.parametrize("as_folder", [False, True])
def test_own_edges_from_graph_json(as_folder, cli, tmp_path, random_graph):
    graphs = [random_graph(5, 7, image_id=number) for number in range(3)]
    add_shard(store := tmp_path / "store", graphs, [""] * 3, {})
    (folder := tmp_path / "graphs").mkdir()
    content = list(map(graph_to_dict, graphs))
    for number, part in enumerate(content if as_folder else [content]):
        (folder / f"{number}.json").write_text(json.dumps(part))
    cli("relgraph", "label", store, "--edges", folder if as_folder else folder / "0.json")
    assert list(map(graph_to_dict, RegionStore(store, "own"))) == content
    content[0]["relations"][0]["object"] = -1
    (folder / "0.json").write_text(json.dumps(content[0]))
    assert "0.json: " in cli("relgraph", "label", store, "--edges", folder, status=1).err


def test_an_id_is_not_taken_for_another_photos_name(cli, tmp_path):
    add_shard(tmp_path, [bare(7, [FAR]), bare(42, [RIDER, HORSE])], ["", ""], {})
    printed = cli("relgraph", "label", tmp_path, "--edges", relations(tmp_path / "r.json"))
    assert "1 of 2 images are annotated; 1 of their 2" in printed.err


def test_only_a_few_unknown_classes_are_listed(random_graph, caplog, table_run):
    graph = random_graph(40)
    graph["box"].label = torch.arange(40)
    graph.names = Names(tuple(f"gizmo {number}" for number in range(40)))
    load_labeller(table_run)(graph)
    assert len(caplog.messages) == 11


@pytest.mark.parametrize("model", ["starter", "table"])
def test_edges_labelled_in_batches_are_those_of_each_image_alone(
    random_graph, monkeypatch, model, table_run
):
    labeller, passes = load_labeller(table_run if model == "table" else None), []
    labeller.model.config.predict.threshold = 0
    graphs = [
        random_graph(boxes, cells=cells, channels=768, image_id=number)
        for number, (boxes, cells) in enumerate([(0, 9), (5, 9), (1, 0), (9, 4), (4, 9)] * 4)
    ]
    for graph in graphs[5:]:  # the relation model can see these
        graph.recipe = json.dumps({"backbone": labeller.model.backbone})
    graphs[6]["box"].x[0, 0] = math.nan
    alone = [labeller(copy.deepcopy(graph))[EDGE] for graph in graphs]
    labeller.model.network.position.register_forward_hook(lambda *_: passes.append(1))
    del alone[6]
    assert sum(len(edges.score) for edges in alone) > 100
    for numbers in (2**22, 2**15 if model == "starter" else 2**11):
        monkeypatch.setattr("relgraph.relations.model.NUMBERS_AT_ONCE", numbers)
        together = [graph[EDGE] for graph in label_stored(labeller, copy.deepcopy(graphs))]
        assert not len(together.pop(6).score)
        torch.testing.assert_close(*([e.to_dict() for e in side] for side in (together, alone)))
        assert (len(passes) <= 4) == (numbers == 2**22)
