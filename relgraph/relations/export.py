"""Exporting a relation model."""

from dataclasses import replace
from pathlib import Path

from relgraph.files import as_path
from relgraph.io.terms import recorded_terms
from relgraph.regions.config import OWL_VIT
from relgraph.relations.model import RelationModel
from relgraph.training.config import RuntimeConfig
from relgraph.training.export import Export, exporting


def export(run: str | Path, out: str | Path, *, overwrite: bool = False) -> None:
    """Write what using a relation model needs, with a card, as ``relgraph export`` does.

    Args:
        run: A run made by ``relgraph train``.
        out: A new folder. It serves wherever the run does, and holds no path of this machine.
        overwrite: Write into a folder that is not empty, in place of any earlier export.
    """
    model = RelationModel.load(run)
    terms = recorded_terms(model.run.path)
    used = [model.backbone, model.network.word_channels and OWL_VIT]
    with exporting(model.run, as_path(out), overwrite) as folder:
        add_relation_model(folder, model)
        folder.add_card(model.run, "relgraph graph PHOTO --model MODEL", used, terms)


def add_relation_model(folder: Export, model: RelationModel, inside: str = "") -> None:
    config = model.config
    backbone = folder.place(model.backbone, inside) or type(config.model).backbone
    config = replace(config, data=[], photos=None, exclude=None, runtime=RuntimeConfig())
    config.model = replace(config.model, backbone=backbone)
    folder.add_run(model.run, config, recorded_terms(model.run.path), inside)
