"""Layers: tensors in, tensors out."""

from captioning.nn.dma import DynamicMixtureAttention
from captioning.nn.region_bert import RegionBERT

__all__ = ["DynamicMixtureAttention", "RegionBERT"]
