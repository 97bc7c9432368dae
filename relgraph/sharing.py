"""``relgraph.export``, for a relation model or a locator."""

from dataclasses import replace
from pathlib import Path

from relgraph.files import Paths
from relgraph.locating.locator import Locator
from relgraph.regions.config import OWL_VIT, SIGLIP
from relgraph.relations.export import shared_relation_model
from relgraph.relations.model import RelationModel, locate
from relgraph.runs.export import SharedModel, export_model
from relgraph.runs.folder import task_of
from relgraph.runs.terms import run_terms
from relgraph.training.stage import RuntimeConfig


def export(
    run: str | Path, out: str | Path, *, overwrite: bool = False, include: Paths | None = None
) -> None:
    """Write what using a model needs, with a card, as ``relgraph export`` does.

    Args:
        run: A run made by ``relgraph teach`` or ``train``.
        out: A new folder. It serves wherever the run does, and holds no path of this machine.
        overwrite: Write into a folder that is not empty, in place of any earlier export.
        include: Local models or files that it may copy, although the run has no record of them.
    """
    if task_of(path := locate(run)) == "locating":
        shared = _shared_locator(Locator.load(path))
    else:
        shared = shared_relation_model(RelationModel.load(path))
    export_model(shared, out, overwrite, include)


def _shared_locator(locator: Locator) -> SharedModel:
    config = replace(
        locator.config, phrases=None, photos=None, val=None, init=None, runtime=RuntimeConfig()
    )
    usage = 'relgraph locate "TEXT" PHOTO --model MODEL'
    return SharedModel(locator.run, config, run_terms(locator.run.path), usage, [OWL_VIT, SIGLIP])
