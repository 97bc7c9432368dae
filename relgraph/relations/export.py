"""What a relation model has to tell the export."""

from dataclasses import replace
from pathlib import Path

from relgraph.files import expecting
from relgraph.io.graph_files import file_terms
from relgraph.regions.config import OWL_VIT
from relgraph.relations.model import RelationModel
from relgraph.relations.taught_report import as_markdown
from relgraph.runs.export import SharedModel
from relgraph.runs.migrate import RELATION_TERMS
from relgraph.runs.terms import OBJECT_MODELS, joined_terms, run_terms
from relgraph.training.stage import RuntimeConfig


def shared_relation_model(model: RelationModel) -> SharedModel:
    """Describe a relation model for an export: its own, or a captioner's."""
    config = replace(
        model.config, data=[], init=None, photos=None, exclude=None, runtime=RuntimeConfig()
    )
    config.model = replace(config.model, backbone=model.backbone or type(config.model).backbone)
    pretrained = [model.backbone, OWL_VIT if model.network.word_channels else None]
    usage = "relgraph graph PHOTO --model MODEL"
    taught = model.taught and model.run.has("scores")
    with expecting(model.run.file("scores"), "a run's record"):
        scores = as_markdown(model.run.read("scores")) if taught else None
    return SharedModel(model.run, config, relation_terms(model), usage, pretrained, scores=scores)


def relation_terms(model: RelationModel) -> list[str]:
    """The run's terms. If it has recorded none, its graph files are asked for shipped models'."""
    if model.run.has("terms"):
        return run_terms(model.run.path)
    shipped = [*RELATION_TERMS, *run_terms(OBJECT_MODELS)]
    of_files = joined_terms(*(file_terms(Path(source.relations)) for source in model.config.data))
    return joined_terms(run_terms(model.run.path), (term for term in of_files if term in shipped))
