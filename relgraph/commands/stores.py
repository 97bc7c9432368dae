"""``relgraph label``."""

import logging
from pathlib import Path

from relgraph.labelling.stores import label_store
from relgraph.relations.labeller import MotifsLabeller
from relgraph.relations.model import RelationModel

log = logging.getLogger(__name__)


def run_label(store: Path, model: str | None) -> None:
    labeller = MotifsLabeller(RelationModel.load(model))
    log.info("%d images have the edge set %s", len(label_store(store, labeller)), labeller.name)
