"""Safetensors files with a checksum: weights, cached vectors and checkpoints. None is a pickle."""

import json
import math
import shutil
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from io import BytesIO
from pathlib import Path
from typing import Any, BinaryIO

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn
from torch.optim import Optimizer

from relgraph.errors import InputError
from relgraph.files import atomic, expecting
from relgraph.runs import migrate


def save_tensors(
    path: Path, tensors: Mapping[str, Tensor], about: dict[str, str] | None = None
) -> None:
    """Write a safetensors file whose metadata is ``about`` and a checksum."""
    # Copies, since the format refuses tensors that share their memory, as tied weights do.
    plain = BytesIO(save({key: t.to("cpu", copy=True).contiguous() for key, t in tensors.items()}))
    header = _read_header(plain)
    start, about = plain.tell(), about or {}
    # Not through `save`, which orders metadata at random: equal runs have equal bytes.
    header["__metadata__"] = about | {"checksum": _checksum(about, plain)}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    plain.seek(start)
    try:
        with atomic(path) as temporary, temporary.open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            shutil.copyfileobj(plain, file)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}; its last good copy is kept") from error


def _read_header(file: BinaryIO) -> dict[str, Any]:
    return json.loads(file.read(int.from_bytes(file.read(8), "little")))


def _checksum(about: Mapping[str, str], data: BinaryIO) -> str:
    """The CRC-32 of the metadata and of the rest of ``data``."""
    value = zlib.crc32(json.dumps(about, sort_keys=True).encode())
    while block := data.read(2**20):
        value = zlib.crc32(block, value)
    return f"{value:08x}"


def require_sound(path: Path, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Refuse tensors that hold NaN, which training never saves."""
    if name := next((name for name, t in tensors.items() if t.isnan().any()), None):
        raise InputError(f"{path}: is damaged: {name} holds NaN")
    return tensors


@contextmanager
def open_tensors(path: Path) -> Iterator[Any]:
    """Open a safetensors file. One that has a checksum must match it."""
    try:
        # Opened here first, since safetensors names neither a missing file nor the true cause.
        with path.open("rb") as raw, safe_open(path, "pt") as file:
            about = _read_header(raw).get("__metadata__") or {}
            if (recorded := about.pop("checksum", None)) and recorded != _checksum(about, raw):
                raise InputError(f"{path}: is damaged: it does not match its checksum")
            yield file
    except SafetensorError as error:
        raise InputError(f"{path}: is damaged: {error}") from error


def load_tensors(path: Path) -> dict[str, Tensor]:
    with open_tensors(path) as file:
        return {name: file.get_tensor(name) for name in file.offset_keys()}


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
    extensions: int = 0  # how often the stage had been given more epochs


def save_checkpoint(path: Path, model: nn.Module, optimizer: Optimizer, position: Position) -> None:
    """Save all that resuming needs. Each step's random state follows from the position."""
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
        return Position(**migrate.position_of_version_1(file.get_tensor))


def load_checkpoint(path: Path, model: nn.Module, optimizer: Optimizer) -> None:
    """Restore the model's weights and the optimiser's state."""
    with open_tensors(path) as file, expecting(path, "a checkpoint"):
        values = require_sound(path, {n: file.get_tensor(n).clone() for n in file.offset_keys()})
        values |= json.loads((file.metadata() or {}).get("plain", "{}"))
        weights, state = {}, defaultdict[int, dict[str, Any]](dict)
        for name, value in values.items():
            match name.split("/"):
                case "model", key:
                    weights[key] = value
                case "optimizer", index, key:
                    state[int(index)][key] = value
        try:
            model.load_state_dict(weights)
        except RuntimeError as error:
            first = "".join(f": {line.strip():.200}" for line in str(error).splitlines()[1:2])
            raise InputError(f"{path}: does not fit this model{first}") from error
        optimizer.load_state_dict(optimizer.state_dict() | {"state": dict(state)})
