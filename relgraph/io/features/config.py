"""The detector's settings when it names imported boxes."""

from dataclasses import dataclass

from relgraph.regions.config import DetectorConfig


@dataclass
class MatchConfig(DetectorConfig):
    """More boxes than a picture would show: one that matches nothing does no harm."""

    min_score: float = 0.3
    max_boxes: int = 100
