"""Giving stored graphs their edges."""

from relgraph.labelling.labellers import Labeller, StoredEdges, load_labeller
from relgraph.labelling.spatial import SpatialLabeller

__all__ = ["Labeller", "SpatialLabeller", "StoredEdges", "load_labeller"]
