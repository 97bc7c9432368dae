"""The config of a captioner, and the list of tasks."""

from dataclasses import dataclass, field
from typing import Literal

from captioning.config.data import CaptionSet, GraphConfig, Split, TaskConfig
from captioning.config.model import DuplexConfig, ModelConfig
from captioning.config.retrieval import RetrievalConfig
from captioning.config.search import SearchConfig
from captioning.config.stages import CrossEntropyConfig, PretrainConfig, SelfCriticalConfig
from relgraph.errors import InputError
from relgraph.training.config import RuntimeConfig

__all__ = [
    "CaptionConfig",
    "CaptionSet",
    "CrossEntropyConfig",
    "DuplexConfig",
    "GraphConfig",
    "ModelConfig",
    "PretrainConfig",
    "SearchConfig",
    "SelfCriticalConfig",
    "Split",
]


@dataclass
class CaptionConfig(TaskConfig):
    task: Literal["captioning"] = "captioning"
    init: str | None = None
    """Start from the weights of this run, or of `starter`."""
    model: ModelConfig = field(default_factory=ModelConfig)
    search: SearchConfig = field(default_factory=SearchConfig)
    pretrain: PretrainConfig = field(default_factory=PretrainConfig)
    xe: CrossEntropyConfig = field(default_factory=CrossEntropyConfig)
    scst: SelfCriticalConfig = field(default_factory=SelfCriticalConfig)
    runtime: RuntimeConfig = field(default_factory=RuntimeConfig)

    def __post_init__(self) -> None:
        if not self.stages:
            raise InputError("nothing to train: in at least one stage, epochs must be above 0")

    @property
    def stages(self) -> dict[str, PretrainConfig | CrossEntropyConfig | SelfCriticalConfig]:
        """The stages that run, in order. Only a model with Region BERT has one to pretrain."""
        names = ["pretrain"] * ("implicit" in self.model.branches) + ["xe", "scst"]
        return {name: getattr(self, name) for name in names if getattr(self, name).epochs}

    @property
    def reads_edges(self) -> bool:
        """Only the explicit branch does, so any other model needs no labeller."""
        return "explicit" in self.model.branches

    @property
    def region_tasks(self) -> list[str]:
        """Region BERT's tasks that have a weight in any stage, and so need a head."""
        tasks = {task for stage in self.stages.values() for task in stage.weights.region_tasks}
        return sorted(tasks) if "implicit" in self.model.branches else []


TASKS = (CaptionConfig, RetrievalConfig)
