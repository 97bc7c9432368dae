"""Training state in one safetensors file, so that resuming loads no pickle.

It needs no random state: each step's randomness follows from the seed and the position.
"""

import json
import math
from collections import defaultdict
from dataclasses import asdict, dataclass, field
from pathlib import Path

from torch import Tensor, nn
from torch.optim import Optimizer

from relgraph.errors import InputError
from relgraph.files import expecting
from relgraph.training.run import open_tensors, require_sound, save_tensors


@dataclass
class Position:
    """How far a run has come."""

    stage: str
    epoch: int = 0  # finished epochs
    step: int = 0  # finished steps of the next one
    sums: dict[str, list[float]] = field(default_factory=dict)  # of its terms: [total, count]
    seconds: float = 0  # spent on it
    best_epoch: int = 0
    best_score: float = -math.inf
    stale: int = 0  # epochs since the score last rose
    scaler: dict[str, float] = field(default_factory=dict)  # the loss scaler's state, in fp16


def save_checkpoint(path: Path, model: nn.Module, optimizer: Optimizer, position: Position) -> None:
    tensors = {f"model/{key}": value for key, value in model.state_dict().items()}
    for index, state in optimizer.state_dict()["state"].items():
        tensors |= {f"optimizer/{index}/{key}": value for key, value in state.items()}
    about = {"position": json.dumps(asdict(position))}
    if plain := [name for name, value in tensors.items() if not isinstance(value, Tensor)]:
        about["plain"] = json.dumps({name: tensors.pop(name) for name in plain})  # such as a count
    save_tensors(path, tensors, about)


def read_position(path: Path) -> Position:
    with open_tensors(path) as file, expecting(path, "a checkpoint"):
        if about := file.metadata():
            return Position(**json.loads(about["position"]))
        # Version 1 had a single stage, and saved only between epochs.
        epoch, best_epoch, best_score = (
            file.get_tensor(f"position/{key}").item()
            for key in ("epoch", "best_epoch", "best_score")
        )
    return Position("xe", int(epoch), best_epoch=int(best_epoch), best_score=best_score)


def load_checkpoint(path: Path, model: nn.Module, optimizer: Optimizer) -> None:
    parts: dict[str, dict[str, Tensor]] = defaultdict(dict)
    with open_tensors(path) as file:
        values = {name: file.get_tensor(name).clone() for name in file.offset_keys()}
        require_sound(path, values)
        with expecting(path, "a checkpoint"):
            values |= json.loads((file.metadata() or {}).get("plain", "{}"))
    for name, value in values.items():
        part, _, key = name.rpartition("/")
        parts[part][key] = value
    try:
        model.load_state_dict(parts["model"])
    except RuntimeError as error:
        raise InputError(f"{path}: does not fit the model in its run's config") from error
    with expecting(path, "a checkpoint"):
        state = {
            int(part.removeprefix("optimizer/")): values
            for part, values in parts.items()
            if part not in ("model", "position")
        }
        optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
