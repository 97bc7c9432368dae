"""Readers of relation annotations, one module for each format."""

from relgraph.io.relations.formats import iter_relations, read_relations, split_file
from relgraph.io.relations.records import AnnotatedImage, plain_name

__all__ = ["AnnotatedImage", "iter_relations", "plain_name", "read_relations", "split_file"]
