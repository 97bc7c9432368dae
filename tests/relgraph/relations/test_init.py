import json

import pytest
import torch
from torch_geometric.data import Data

import relgraph
from relgraph import InputError
from relgraph.relations.model import STARTER, RelationModel
from relgraph.runs.folder import seen_digests
from relgraph.runs.terms import run_terms

FROZEN = {"xe.epochs": 1, "xe.lr": 1e-12, "xe.weight_decay": 0}


def chances(run, predicates):
    """Each predicate's share for a person on a horse, and for one beside it."""
    model = RelationModel.load(run)
    label = torch.tensor(list(map(model.label_map.class_number, ["person", "horse", "person"])))
    xyxy = torch.tensor([[20.0, 0, 40, 40], [10, 25, 50, 65], [-20, 25, 0, 65]])
    image = Data(label=label, xyxy=xyxy, edge_index=torch.tensor([[0, 2], [1, 1]]))
    [given] = model._parts(image)
    logits = model.network(given.pop("label"), **given)
    return logits[:, [model.names.predicates.index(p) for p in predicates]].softmax(-1)


def edited(relation_file, path, predicates, more_classes=()):
    content = json.loads(relation_file.read_text())
    content["rel_categories"] = [{"id": n, "name": p} for n, p in enumerate(predicates, start=1)]
    content["rel_annotations"][5]["predicate_id"] = len(predicates)
    for number, name in enumerate(more_classes, start=10):
        content["categories"].append({"id": number, "name": name})
        content["annotations"][number]["category_id"] = number
    path.write_text(json.dumps(content))
    return path


def test_a_run_begins_as_its_init_although_the_names_are_numbered_otherwise(
    relation_file, relation_run, tmp_path
):
    data = edited(relation_file, tmp_path / "more.json", ["riding", "leading", "feeding"], ["ant"])
    settings = FROZEN | {"init": relation_run, "val_share": 0}
    relgraph.train_relations("motifs", run := tmp_path / "run", relations=data, settings=settings)
    assert RelationModel.load(run).names.predicates == ("feeding", "leading", "riding")
    ours, theirs = (chances(path, ["riding", "leading"]) for path in (run, relation_run))
    assert theirs[0, 0] > 0.9
    assert torch.allclose(ours, theirs, atol=1e-4)


def test_a_run_begins_as_the_starter_and_inherits_its_terms_and_images(relation_file, tmp_path):
    data = edited(relation_file, tmp_path / "own.json", words := ["riding", "next to"])
    settings = FROZEN | {"init": "starter"}
    relgraph.train_relations("motifs", run := tmp_path / "run", relations=data, settings=settings)
    assert torch.allclose(chances(run, words), chances(STARTER, words), atol=1e-4)
    assert set(run_terms(STARTER)) <= set(run_terms(run))
    ours, starters = (seen_digests(RelationModel.load(path).run) for path in (run, None))
    assert starters < ours


def test_it_resumes_and_exports_without_its_init(relation_file, relation_run, tmp_path):
    relgraph.export(relation_run, init := tmp_path / "init")
    given = {"relations": relation_file, "settings": FROZEN | {"init": init}}
    relgraph.train_relations("motifs", run := tmp_path / "run", **given)
    init.rename(tmp_path / "gone")
    relgraph.train_relations("motifs", run, **given)
    relgraph.export(run, tmp_path / "shared")
    assert str(tmp_path) not in (tmp_path / "shared" / "config.yaml").read_text()


def test_another_width_is_refused(relation_file, relation_run, tmp_path):
    settings = {"init": relation_run, "model.width": 64}
    with pytest.raises(InputError, match=r"has model\.width 32"):
        relgraph.train_relations(
            "motifs", tmp_path / "run", relations=relation_file, settings=settings
        )
