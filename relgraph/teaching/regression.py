"""Logistic regressions for few examples, each with a penalty that cross-validation chooses."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

RANK = 384  # the principal components of the features that are used
PENALTIES = (0.02, 0.2, 2.0)
MIN_GAIN = 1.0  # in held-out loss, for each step to a weaker penalty
FOLDS = 3
TRUST_PENALTY, BIAS_PENALTY = 5.0, 0.3
STEPS = 40
COLUMNS_AT_ONCE = 8


class Table(NamedTuple):
    """The rows from which ``C`` regressions learn. They share their features."""

    x: Tensor
    """``[N, D]``."""
    cues: Tensor
    """``[N, C, K]``: what frozen models say of each row, which is trusted without much evidence."""
    target: Tensor
    """``[N, C]``, from 0 to 1."""
    weight: Tensor
    """``[N, C]``; 0 where the target is unknown."""
    photo: Tensor
    """``[N]``: each row's photo, by number. Whole photos are held out."""


class Regression(NamedTuple):
    """Its logits are ``x @ weight.T + (cues * trust).sum(-1) + bias``."""

    weight: Tensor
    trust: Tensor
    bias: Tensor


def minimise(loss: Callable[[], Tensor], parameters: list[Tensor]) -> None:
    """Run L-BFGS on the parameters, in place."""
    optimiser = torch.optim.LBFGS(
        parameters, max_iter=STEPS, history_size=10, line_search_fn="strong_wolfe"
    )

    def closure() -> Tensor:
        optimiser.zero_grad()
        (value := loss()).backward()
        return value

    for parameter in parameters:
        parameter.requires_grad_()
    optimiser.step(closure)  # which enables gradients
    for parameter in parameters:
        parameter.requires_grad_(False)


def fit_regressions(table: Table, usual_trust: Tensor) -> Regression:
    """Fit each column of the table. Without evidence, its logit is its cues by the ``usual_trust``.

    A familiar thing is best left to its cues, and a strange one needs free weights. So each column
    gets the penalty that does best on photos that are held out; or, if it has examples in only one
    fold, the strongest.
    """
    mean = table.x.mean(0)
    centred = table.x - mean
    basis = torch.linalg.eigh(centred.T @ centred)[1][:, -RANK:]
    z, penalties = centred @ basis, torch.tensor(PENALTIES)
    in_fold = F.one_hot(table.photo % FOLDS, FOLDS).float()
    chosen = torch.full((table.target.size(1),), PENALTIES[-1])

    def part(columns: Tensor) -> Table:
        cues, target, weight = (values[:, columns] for values in table[1:4])
        return Table(z, cues, target, weight, table.photo)

    spread = (in_fold.T @ (table.target * table.weight) > 0).sum(0) > 1
    for columns in filter(len, spread.nonzero()[:, 0].split(COLUMNS_AT_ONCE)):
        held_out, tried = in_fold.repeat(1, len(penalties)), penalties.repeat_interleave(FOLDS)
        some = part(columns)
        fitted = _solve(some, 1 - held_out, tried[:, None].repeat(1, len(columns)), usual_trust)
        losses = (_losses(some, fitted) * held_out[..., None]).sum(0)
        losses = losses.unflatten(0, (-1, FOLDS)).sum(1)
        chosen[columns] = penalties[
            (losses - MIN_GAIN * torch.arange(len(losses))[:, None]).argmin(0)
        ]

    fits = [
        _solve(part(columns), torch.ones(len(z), 1), chosen[None, columns], usual_trust)
        for columns in torch.arange(len(chosen)).split(COLUMNS_AT_ONCE)
    ]
    weight, trust, bias = (torch.cat(values, 1)[0] for values in zip(*fits, strict=True))
    weight = weight @ basis.T
    return Regression(weight, trust, bias - weight @ mean)


def _losses(table: Table, fit: Regression) -> Tensor:
    """Return the loss of each row, in each variant of each column: ``[N, V, C]``."""
    logits = F.linear(table.x, fit.weight.flatten(0, 1), fit.bias.flatten())
    logits = logits.unflatten(1, fit.bias.shape) + torch.einsum(
        "nck,vck->nvc", table.cues, fit.trust
    )
    return table.weight[:, None] * (F.softplus(logits) - table.target[:, None] * logits)


def _solve(table: Table, rows: Tensor, penalty: Tensor, usual_trust: Tensor) -> Regression:
    """Fit ``V`` variants at once, each with its own ``rows`` [N, V] and ``penalty`` [V, C].

    Each parameter is scaled by a guess at the loss's curvature, which L-BFGS is slow to learn.
    """
    examples = rows.T @ (table.weight * table.target) + 1  # [V, C]
    scales = [
        (examples[..., None] * table.x.square().mean(0) + penalty[..., None]).rsqrt(),
        (4 * examples[..., None] + TRUST_PENALTY).rsqrt(),
        (examples + BIAS_PENALTY).rsqrt(),
    ]
    free = [torch.zeros(*penalty.shape, *x.shape[-1:]) for x in (table.x, table.cues)]
    free.append(torch.zeros_like(penalty))

    def fit() -> Regression:
        weight, trust, bias = map(torch.mul, free, scales)
        return Regression(weight, trust + usual_trust, bias)

    def loss() -> Tensor:
        now = fit()
        prior = (penalty * now.weight.square().sum(-1)).sum()
        prior = prior + TRUST_PENALTY * (now.trust - usual_trust).square().sum()
        prior = prior + BIAS_PENALTY * now.bias.square().sum()
        return (_losses(table, now) * rows[..., None]).sum() + prior / 2

    minimise(loss, free)
    return fit()
