"""Choosing the precision that the hardware computes well in."""

from typing import Literal

import torch

Precision = Literal["auto", "fp32", "bf16"]


def choose_dtype(setting: Precision, device: torch.device) -> torch.dtype:
    """``auto`` is bf16 where the device has instructions for it: emulated, bf16 is slower."""
    if setting == "auto":
        return torch.bfloat16 if _has_bf16(device) else torch.float32
    return {"fp32": torch.float32, "bf16": torch.bfloat16}[setting]


def _has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        with torch.cuda.device(device):
            return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and (
        torch.cpu._is_amx_tile_supported() or torch.cpu._is_avx512_bf16_supported()
    )
