"""What every long job needs: a device, a precision, batches and a progress bar."""

import copy
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import islice
from typing import Any, Literal, Self, TypeVar

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from tqdm import tqdm

T = TypeVar("T")
Precision = Literal["auto", "fp32", "bf16"]
ALIGNMENT = 64  # bytes, as PyTorch aligns its own tensors


def default_device() -> torch.device:
    """A GPU if there is one; under ``torchrun``, this process's own."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    if (rank := os.environ.get("LOCAL_RANK", "")).isdecimal():
        return torch.device("cuda", int(rank) % torch.cuda.device_count())
    return torch.device("cuda")


def autocast(device: torch.device, precision: Precision) -> torch.autocast:
    """Mixed precision for a model that is trained here. A CPU uses it only when told to."""
    wanted = precision == "bf16" or device.type == "cuda"
    enabled = wanted and choose_dtype(precision, device) == torch.bfloat16
    return torch.autocast("cuda" if device.type == "cuda" else "cpu", torch.bfloat16, enabled)


def without_cudnn_attention() -> AbstractContextManager:
    """For attention whose shapes keep changing: cuDNN's is reported to plan slowly for each."""
    if torch.compiler.is_compiling():
        return sdpa_kernel(
            [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
        )
    return _cudnn_attention_off()


@contextmanager
def _cudnn_attention_off() -> Iterator[None]:
    """Unlike ``sdpa_kernel``, this keeps the user's choice among the others, and costs little."""
    backends = torch.backends.cuda
    before = backends.cudnn_sdp_enabled()
    backends.enable_cudnn_sdp(before and not backends.math_sdp_enabled())  # never the last one
    try:
        yield
    finally:
        backends.enable_cudnn_sdp(before)


class Movable:
    """A batch, or a part of one, whose tensors can be pinned and sent to a device."""

    def to(self, device: torch.device) -> Self:
        return self._map(lambda tensor: tensor.to(device, non_blocking=device.type == "cuda"))

    def pin_memory(self) -> Self:
        return self._map(Tensor.pin_memory)

    def share_memory(self) -> Self:
        """Move every tensor into one shared block, since each block costs a handshake to send."""
        sizes: list[int] = []

        def measure(tensor: Tensor) -> Tensor:
            sizes.append(-(-tensor.nbytes // ALIGNMENT) * ALIGNMENT)
            return tensor

        def move(tensor: Tensor) -> Tensor:
            place = next(places)[: tensor.nbytes]
            return place.view(tensor.dtype).view(tensor.shape).copy_(tensor)

        self._map(measure)
        places = iter(_shared_bytes(sum(sizes)).split(sizes))
        return self._map(move)

    def _map(self, change: Callable[[Tensor], Tensor]) -> Self:
        changed = copy.copy(self)
        for name, value in vars(self).items():
            if isinstance(value, Movable):
                setattr(changed, name, value._map(change))
            elif isinstance(value, Tensor):
                setattr(changed, name, change(value))
        return changed


def _shared_bytes(size: int) -> Tensor:
    try:  # private; the stock way first fills the block with a copy of nothing
        return torch.empty(0, dtype=torch.uint8).set_(torch.UntypedStorage._new_shared(size))
    except (AttributeError, TypeError):
        return torch.empty(size, dtype=torch.uint8).share_memory_()


def chunks(items: Iterable[T], size: int) -> Iterator[list[T]]:
    iterator = iter(items)
    while chunk := list(islice(iterator, size)):
        yield chunk


def progress(items: Iterable[T], title: str, unit: str, **options: Any) -> tqdm:
    """A bar on stderr that shows only on a terminal, and only once the job has taken a second."""
    disable = None if os.environ.get("RANK", "0") == "0" else True
    return tqdm(items, desc=title, unit=unit, delay=1, disable=disable, leave=False, **options)


def choose_dtype(setting: Precision, device: torch.device) -> torch.dtype:
    """``auto`` is bf16 where the device has instructions for it: emulated, bf16 is slower."""
    if setting == "auto":
        return torch.bfloat16 if _has_bf16(device) else torch.float32
    return {"fp32": torch.float32, "bf16": torch.bfloat16}[setting]


def _has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        with torch.cuda.device(device):
            return torch.cuda.is_bf16_supported(including_emulation=False)
    probes = ("_is_amx_tile_supported", "_is_avx512_bf16_supported")  # private; without them, fp32
    return device.type == "cpu" and any(getattr(torch.cpu, name, bool)() for name in probes)
