"""Labelling a whole store."""

import logging
from pathlib import Path

from relgraph.io.shards import write_edges
from relgraph.io.store import RegionStore, edges_path, list_shards, shard_graphs
from relgraph.relations.labeller import MotifsLabeller
from relgraph.runtime import progress

log = logging.getLogger(__name__)


def label_store(store: Path, labeller: MotifsLabeller) -> RegionStore:
    """Write edges beside each shard that lacks this labeller's, and open the store with them."""
    name = labeller.name
    missing = [shard for shard in list_shards(store) if not edges_path(shard, name).exists()]
    if missing:
        log.info("labelling the edges of %s", store)
    for shard in progress(missing, "labelling", "shard"):
        write_edges(edges_path(shard, name), [labeller(graph) for graph in shard_graphs(shard)])
    return RegionStore(store, name)
