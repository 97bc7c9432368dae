"""Starting a relation model from another run's weights: ``relgraph train --init``."""

from dataclasses import replace
from pathlib import Path

import torch

from relgraph.errors import InputError
from relgraph.files import real_path
from relgraph.graph import UNKNOWN
from relgraph.nn import Motifs
from relgraph.relations.config import RelationConfig
from relgraph.relations.model import RelationModel, locate
from relgraph.relations.open_model import OpenRelationModel
from relgraph.relations.predicates import in_ing_form
from relgraph.runs.folder import Run
from relgraph.runs.hub import is_hub_name
from relgraph.runs.settings import Settings, flatten, load_config

INHERITED = ("width", "backbone", "class_table", "head", "heads")  # of the section `model`
PREDICATE_ROWS = ("head.3.weight", "head.3.bias", "pair_bias.weight")


def like_its_init(config: RelationConfig, settings: Settings, out: Path) -> RelationConfig:
    """Give a config the network of the run that it starts from. A run that has begun has it."""
    if config.init != "starter" and not is_hub_name(str(config.init)):
        config = replace(config, init=str(real_path(str(config.init))))
    begun = Run.begun(out, "relations")
    source = begun or Run(locate(config.init), "relations")
    theirs = load_config(RelationConfig, source.config).model
    inherited = {key: getattr(theirs, key) for key in INHERITED}
    for key, value in inherited.items():
        if f"model.{key}" in flatten(settings or {}) and getattr(config.model, key) != value:
            raise InputError(f"{config.init}: has model.{key} {value}; leave that setting out")
    return replace(config, model=replace(config.model, **inherited))


def take_weights(model: RelationModel, init: RelationModel) -> None:
    """Copy what fits. Classes and predicates are matched by name, and new ones stay as they are."""
    ours, theirs = model.network.state_dict(), init.network.state_dict()
    classes = [init.label_map.classes.get(name, UNKNOWN) for name in model.names.classes]
    known = init.label_map.predicates
    predicates = [known.get(p, known.get(in_ing_form(p), UNKNOWN)) for p in model.names.predicates]
    if not isinstance(model.network, Motifs):
        if (model.names.classes, model.names.predicates) != (
            init.names.classes,
            init.names.predicates,
        ):
            raise InputError(
                f"{init.run.path}: has other classes or predicates than the data, and a plug-in's "
                "weights cannot be matched by name"
            )
        model.network.load_state_dict({k: v for k, v in theirs.items() if k in ours}, strict=False)
        return
    if isinstance(init, OpenRelationModel):  # which has rows for any predicate
        theirs |= init.with_predicates(model.names.predicates).output_layers()
        predicates = list(range(len(predicates)))
    # The last row is for the class "unknown", or for the background.
    class_rows = torch.tensor([*classes, len(init.names.classes)])
    predicate_rows = torch.tensor([*predicates, len(theirs["head.3.bias"]) - 1])
    rows = dict.fromkeys(PREDICATE_ROWS, predicate_rows)
    rows |= {"embedding.weight": class_rows, "words": class_rows[:-1]}
    for key in ours.keys() & theirs.keys():
        if key in rows:
            found = rows[key] != UNKNOWN
            ours[key][found] = theirs[key][rows[key][found]]
        elif not key.startswith(("frequency_bias", "reranker")):  # those come from the new data
            ours[key].copy_(theirs[key])
