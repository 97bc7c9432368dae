"""Starting from another run's weights. Unlike resuming, it takes nothing else from that run."""

import logging
from collections.abc import Sequence

from torch import Tensor

from captioning.data.vocabulary import SPECIAL
from captioning.trained import TrainedModel
from relgraph.errors import InputError
from relgraph.io.store import check_features

log = logging.getLogger(__name__)

_PREDICATE_TABLES = ("label_bias.weight", "label_embedding.weight")


def warm_start(model: TrainedModel, source: TrainedModel) -> None:
    """Copy every tensor that both have in one shape; rows of words and predicates go by name."""
    check_features(str(source.run.path), source.recipe, model.recipe)
    ours, theirs = model.network.state_dict(), source.network.state_dict()
    word_tables = [f"decoder.{name}" for name in model.network.decoder.word_tables]
    word_tables.append("encoder.matcher.vectors")
    words = [(*SPECIAL, *m.vocabulary.words) for m in (model, source)]
    predicates = [(*m.predicates, None) for m in (model, source)]  # the self-loops' row comes last
    fresh = []
    for name, tensor in ours.items():
        old = theirs.get(name)
        if old is None or old.shape[1:] != tensor.shape[1:]:
            fresh.append(name)
        elif name in word_tables:
            _copy_rows(tensor, old, *words)
        elif name.endswith(_PREDICATE_TABLES):
            _copy_rows(tensor, old, *predicates)
        elif old.shape == tensor.shape:
            tensor.copy_(old)
        else:
            fresh.append(name)
    if all(name in fresh for name in ours if ours[name].dim() > 1):
        raise InputError(f"{source.run.path}: none of its weights fit; give `model` its sizes")
    shared = len(set(model.vocabulary.words) & set(source.vocabulary.words))
    parts = sorted({".".join(name.split(".")[:2]) for name in fresh})
    log.info(
        "starting from %s, which knows %d of the %d words%s",
        source.run.path,
        shared,
        len(model.vocabulary.words),
        f"; new weights in {', '.join(parts)}" if parts else "",
    )


def _copy_rows(
    table: Tensor, old: Tensor, names: Sequence[str | None], old_names: Sequence[str | None]
) -> None:
    old_rows = {name: row for row, name in enumerate(old_names)}
    rows = [row for row, name in enumerate(names) if name in old_rows]
    table[rows] = old[[old_rows[names[row]] for row in rows]].to(table.device)
