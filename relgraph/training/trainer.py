"""The trainer, which takes one step: forward, backward and update, on one process or many."""

from collections.abc import Mapping
from contextlib import nullcontext
from functools import partial

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs, PartialState
from accelerate.utils import broadcast, send_to_device
from torch import Tensor, nn

from relgraph.devices import announce, autocast, mixed_dtype
from relgraph.distributed import this_process
from relgraph.errors import InputError
from relgraph.training.batches import Parts
from relgraph.training.stage import RuntimeConfig, Stage, StageConfig, Term

FIRST_SCALE, MIN_SCALE = 2.0**6, 2.0**-20  # of the loss in fp16, which is a sum and not a mean


class Trainer:
    """A stage's objective on its device, with its optimiser."""

    def __init__(self, stage: Stage, runtime: RuntimeConfig, device: torch.device) -> None:
        if any(map(nn.parameter.is_lazy, stage.model.parameters())):
            raise InputError("the model has lazy layers; call it on one batch before training it")
        self.config, self.device, self.model = stage.config, device, stage.model
        self.precision, dtype = runtime.precision, mixed_dtype(runtime.precision, device)
        announce("training", device, dtype)
        self.scaler = torch.amp.GradScaler(device.type, FIRST_SCALE, enabled=dtype == torch.float16)
        stage.objective.to(device)
        self._frozen = [p for part in stage.frozen for p in part.parameters() if p.requires_grad]
        for parameter in self._frozen:
            parameter.requires_grad_(False)
        if runtime.compile:
            _compile_blocks(stage.model)
        self.parameters = [p for p in stage.objective.parameters() if p.requires_grad]
        if not set(self.parameters) <= set(stage.model.parameters()):
            raise InputError(
                f"{stage.name}: its objective has parameters outside its model, which would not "
                "be saved; put them in the model"
            )
        make = stage.optimizer or partial(adam, config=stage.config)
        self.optimizer = make(self.parameters)
        if device.type == "mps":
            # Before PyTorch 2.13, its fused kernels take `grad_scale` and `found_inf` and ignore
            # them. Without this claim, gradients are divided, and overflows skipped, beforehand.
            self.optimizer._step_supports_amp_scaling = False  # type: ignore[attr-defined]
        self._shares = [group["lr"] / stage.config.lr for group in self.optimizer.param_groups]
        self.world_size = this_process().world_size
        self.accelerator = Accelerator(
            cpu=PartialState().device.type == "cpu",
            mixed_precision="no",
            # Most buffers are constants, and the reward's are large: see `share_buffers`.
            kwargs_handlers=[DistributedDataParallelKwargs(broadcast_buffers=False)],
        )
        self.objective = self.accelerator.prepare_model(stage.objective, device_placement=False)

    def share_buffers(self) -> None:
        """Give every process the first one's saved buffers, such as BatchNorm's statistics."""
        saved = self.model.state_dict().keys()
        broadcast([buffer for name, buffer in self.model.named_buffers() if name in saved])

    def close(self) -> None:
        """Thaw what this stage froze, and nothing else."""
        for parameter in self._frozen:
            parameter.requires_grad_(True)

    def step(self, parts: Parts, rate: float) -> dict[str, Tensor]:
        """Learn from a batch, and return each term's ``[total, count]`` over all processes.

        Each part's gradient is weighted by its main term's count, so for that term any way of
        cutting up the batch gives the same step. Nothing here waits for the device.
        """
        sums = self.backward(parts)
        self.scaler.unscale_(self.optimizer)
        gradients = [p.grad for p in self.parameters if p.grad is not None]
        scale = self.world_size / next(iter(sums.values()))[1].clamp(min=1)
        norm = nn.utils.get_total_norm(gradients) * scale
        divisor = (norm / self.config.clip).clamp(min=1) / scale
        for gradient in gradients:
            gradient.div_(divisor)
        for group, share in zip(self.optimizer.param_groups, self._shares, strict=True):
            group["lr"] = share * rate
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        gradient = torch.stack([norm, torch.ones_like(norm)])
        if self.scaler.is_enabled():
            # A step that overflowed was skipped, and is a fault only if no scale helps.
            hopeless = self.scaler.scale(torch.ones_like(norm)) < MIN_SCALE
            gradient = gradient.where(norm.isfinite() | hopeless, 0)
        return sums | {"gradient": gradient}

    def backward(self, parts: Parts) -> dict[str, Tensor]:
        """Leave the mean over processes of the count-weighted gradients in the parameters."""
        tallies = []
        for number, (batch, counts) in enumerate(parts, start=1):
            last = number == len(parts)
            with nullcontext() if last else self.accelerator.no_sync(self.objective):
                with autocast(self.device, self.precision):
                    terms = self.objective(send_to_device(batch, self.device))
                require_terms(terms)
                tallies.append(tally(terms) * counts)
                self.scaler.scale(loss(terms) * tallies[-1][0, 1]).backward()
        sums = self.accelerator.reduce(torch.stack(tallies).sum(0), "sum")
        return dict(zip(terms, sums, strict=True))


def require_terms(terms: object) -> None:
    found = terms.values() if isinstance(terms, Mapping) else ()
    if not (found and all(isinstance(t, Term) and isinstance(t.total, Tensor) for t in found)):
        raise InputError('an objective must return {"name": Term(total, count)}; total is a tensor')


def loss(terms: Mapping[str, Term]) -> Tensor:
    """The weighted sum of the terms' means."""
    parts = [
        t.weight * t.total.float() / _count(t).clamp(min=1) for t in terms.values() if t.weight
    ]
    return torch.stack(parts).sum()


def tally(terms: Mapping[str, Term]) -> Tensor:
    """A row of ``[total, count]`` for each term."""
    return torch.stack([torch.stack([t.total.detach().float(), _count(t)]) for t in terms.values()])


def _count(term: Term) -> Tensor:
    if isinstance(term.count, Tensor):
        return term.count.float()
    return torch.full((), float(term.count), device=term.total.device)


def _compile_blocks(model: nn.Module) -> None:
    """Compile each repeated layer alone: they share their code, and their sizes stay dynamic."""
    for module in model.modules():
        if isinstance(module, nn.ModuleList):
            for block in module:
                block.compile(dynamic=True)


def adam(parameters: list[nn.Parameter], config: StageConfig) -> torch.optim.Optimizer:
    """AdamW, with weight decay on matrices alone."""
    groups = [
        {"params": [p for p in parameters if p.dim() > 1], "weight_decay": config.weight_decay},
        {"params": [p for p in parameters if p.dim() <= 1], "weight_decay": 0.0},
    ]
    fused = all(p.device.type in ("cpu", "cuda", "mps", "xpu") for p in parameters)
    return torch.optim.AdamW(groups, lr=config.lr, fused=fused or None)
