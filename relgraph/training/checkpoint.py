"""Training state in one safetensors file, so that resuming loads no pickle."""

import math
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from relgraph.training.run import load_tensors, save_tensors


@dataclass
class Position:
    """How far a stage has come."""

    epoch: int = 0
    best_epoch: int = 0
    best_score: float = -math.inf


def save_checkpoint(path: Path, model: nn.Module, optimizer: Optimizer, position: Position) -> None:
    tensors = {f"model/{key}": value for key, value in model.state_dict().items()}
    for index, state in optimizer.state_dict()["state"].items():
        tensors |= {f"optimizer/{index}/{key}": value for key, value in state.items()}
    for key, value in vars(position).items():
        tensors[f"position/{key}"] = torch.tensor(value, dtype=torch.float64)
    save_tensors(path, tensors)


def load_checkpoint(path: Path, model: nn.Module, optimizer: Optimizer) -> Position:
    parts: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in load_tensors(path).items():
        part, key = name.rsplit("/", 1)
        parts[part][key] = tensor
    model.load_state_dict(parts.pop("model"))
    position = parts.pop("position")
    state = {int(part.removeprefix("optimizer/")): values for part, values in parts.items()}
    optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
    return Position(
        int(position["epoch"]), int(position["best_epoch"]), float(position["best_score"])
    )
