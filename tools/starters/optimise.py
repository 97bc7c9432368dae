"""The short loop that trains the object models, which need no run folder."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from relgraph.runtime import progress


def optimise(
    model: nn.Module,
    loss: Callable[[Tensor], Tensor],
    examples: int,
    batch: int,
    epochs: int,
    weight_decay: float = 0.2,
) -> None:
    """Minimise ``loss``, which is given the numbers of a batch's examples."""
    decays = {p: p.dim() > 1 and name != "trust" for name, p in model.named_parameters()}
    groups: list[dict[str, Any]] = [
        {"params": [p for p in decays if decays[p] == flag], "weight_decay": flag * weight_decay}
        for flag in (True, False)
    ]
    optimiser = torch.optim.AdamW(groups, fused=True)
    steps = epochs * -(-examples // batch)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 3e-3, steps, pct_start=0.1)
    model.train()
    for _ in progress(range(epochs), "training", "epoch"):
        for rows in torch.randperm(examples).split(batch):
            optimiser.zero_grad()
            loss(rows).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 2.0)
            optimiser.step()
            schedule.step()
    model.eval()
