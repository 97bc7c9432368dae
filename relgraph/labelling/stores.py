"""Labelling a whole store."""

import logging
from pathlib import Path

from relgraph.errors import InputError
from relgraph.files import Paths, as_path, as_paths
from relgraph.io.shards import write_edges
from relgraph.io.store import (
    RegionStore,
    edges_path,
    first_edges,
    keep_first_edges,
    list_shards,
    shard_graphs,
)
from relgraph.labelling.labellers import (
    Labeller,
    MotifsLabeller,
    StoredEdges,
    label_stored,
    load_labeller,
    require_classes,
)
from relgraph.labelling.own import add_own_edges
from relgraph.runtime import progress

log = logging.getLogger(__name__)


def label(
    store: str | Path | RegionStore,
    *,
    model: str | Path | None = None,
    edges: Paths | None = None,
    name: str | None = None,
    skip_corrupt: bool = False,
) -> RegionStore:
    """Give a store's images their edges, as ``relgraph label`` does, and open it with them.

    Args:
        store: What :func:`extract` or :func:`import_features` made, or its path.
        model: A relation run, ``"coco80"``, or ``"spatial"`` for edges from geometry alone; by
            default, the starter model.
        edges: Your own edges instead: relation files or graph files.
        name: What to call those; by default, ``own``.
        skip_corrupt: Warn of each corrupt row in them, and go on without it.
    """
    path = as_path(store)
    if edges and model:
        raise InputError("give either --model or --edges")
    if edges:
        name = "own" if name is None else name
        graphs = add_own_edges(path, as_paths(edges), name, skip_corrupt)
    elif name or skip_corrupt:
        raise InputError("--name and --skip-corrupt go only with --edges")
    else:
        labeller = load_labeller(model)
        graphs, name = label_store(path, labeller), labeller.name
    log.info("%d images have the edge set %s", len(graphs), name)
    if (first := first_edges(path)) not in (None, name):
        log.info("unless that set is asked for by name, the store still opens with %s", first)
    return graphs


def label_store(store: Path, labeller: Labeller) -> RegionStore:
    """Write edges beside each shard that lacks this labeller's, and open the store with them."""
    name = labeller.name
    if isinstance(labeller, StoredEdges):
        labelled = RegionStore(store, name)
        labeller.predicates = labelled.predicates
        return labelled
    missing = _unlabelled(store, name)
    if missing:
        if isinstance(labeller, MotifsLabeller):
            require_classes(str(store), next(shard_graphs(missing[0])))
            labeller.model.announce()
        log.info("labelling the edges of %s", store)
        keep_first_edges(store, name)
    for shard in progress(missing, "labelling", "shard"):
        write_edges(edges_path(shard, name), label_stored(labeller, shard_graphs(shard)))
    first = first_edges(store)
    if first and first != name and _unlabelled(store, first):
        released = load_labeller("coco80")
        if first == released.name:  # so that a store labelled by it opens with its new photos too
            label_store(store, released)
    return RegionStore(store, name)


def _unlabelled(store: Path, name: str) -> list[Path]:
    return [shard for shard in list_shards(store) if not edges_path(shard, name).exists()]
