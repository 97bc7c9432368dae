import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from relgraph.geometry import iou
from relgraph.regions.detectors import Detections
from relgraph.regions.taught import box_deltas, moved
from relgraph.teaching import regression
from relgraph.teaching.metrics import ap_by_name, matching_triplets
from relgraph.teaching.regression import Table, fit_regressions

SEEDS = st.integers(0, 2**31)


def random_boxes(count):
    corner, size = 10 * torch.rand(count, 2), 10 + 10 * torch.rand(count, 2)
    return torch.cat([corner, corner + size], -1)


@given(SEEDS)
def test_a_box_moved_by_its_deltas_is_its_target(seed):
    torch.manual_seed(seed)
    boxes, targets = random_boxes(5), random_boxes(5)
    assert torch.allclose(moved(boxes, box_deltas(boxes, targets)), targets, atol=1e-4)


def plain_ap(found, truth, name):
    rows = [
        (float(score), photo, box)
        for photo, boxes in enumerate(found)
        for box, label, score in zip(*boxes, strict=True)
        if label == name
    ]
    total, taken, curve = sum(int((labels == name).sum()) for _, labels in truth), set(), []
    for rank, (_, photo, box) in enumerate(sorted(rows, key=lambda row: -row[0]), start=1):
        near = [
            (float(iou(box, true)), number)
            for number, (true, label) in enumerate(zip(*truth[photo], strict=True))
            if label == name
        ]
        if near and max(near)[0] >= 0.5:
            taken.add((photo, max(near)[1]))
        curve.append((len(taken), len(taken) / rank))
    best = [max((p for hits, p in curve if hits >= n), default=0) for n in range(1, total + 1)]
    return sum(best) / total if total else None


@given(SEEDS)
def test_ap_equals_a_plain_loop(seed):
    torch.manual_seed(seed)
    counts = torch.randint(6, (3, 2)).tolist()
    found = [Detections(random_boxes(n), torch.randint(2, (n,)), torch.rand(n)) for n, _ in counts]
    truth = [(random_boxes(n), torch.randint(2, (n,))) for _, n in counts]
    expected = [plain_ap(found, truth, name) for name in range(3)]
    assert ap_by_name(found, truth, 3) == pytest.approx(expected)


def test_a_triplet_needs_both_boxes_their_names_and_its_predicate():
    xyxy, label = torch.tensor([[0.0, 0, 9, 9], [20, 0, 29, 9]]), torch.tensor([0, 1])
    boxes = torch.cat([xyxy, xyxy[1:], xyxy[1:] + 6])
    found = Detections(boxes, torch.tensor([0, 1, 0, 1]), torch.ones(4))
    said = torch.tensor([[0, 0, 1], [0, 1, 1], [1, 0, 0], [0, 0, 2], [0, 0, 3]])
    match = matching_triplets(found, said, xyxy, label, torch.tensor([[0, 0, 1]]))
    assert match[:, 0].tolist() == [True, False, False, False, False]


def table_of(x, cues, target, weight=None):
    weight = torch.ones_like(target) if weight is None else weight
    return Table(x, cues, target, weight, torch.arange(len(x)) // 10)


def test_the_fit_is_the_minimum_that_newtons_method_finds(monkeypatch):
    monkeypatch.setattr(regression, "PENALTIES", (0.7,))
    x, cues, weight = torch.randn(90, 4) + 2, torch.randn(90, 2, 1), 2 * torch.rand(90, 2)
    target = (x[:, :2] - 2 + cues[..., 0] + torch.randn(90, 2) > 0).float()
    fit = fit_regressions(table_of(x, cues, target, weight), torch.tensor([0.5]))
    penalty = torch.tensor([*[0.7] * 4, regression.TRUST_PENALTY, 0])
    for column in range(2):
        rows = F.pad(torch.cat([x, cues[:, column]], -1), (0, 1), value=1)
        start = torch.tensor([0, 0, 0, 0, 0.5, 0])
        w = start.clone()
        for _ in range(20):
            p = (rows @ w).sigmoid()
            slope = rows.T @ (weight[:, column] * (p - target[:, column])) + penalty * (w - start)
            curvature = (rows.T * weight[:, column] * p * (1 - p)) @ rows + penalty.diag()
            w -= torch.linalg.solve(curvature, slope)
        ours = torch.cat([fit.weight[column], fit.trust[column], fit.bias[column, None]])
        assert torch.allclose(ours, w, atol=0.02)


def test_features_that_only_fit_noise_get_the_strong_penalty_and_telling_ones_the_weak():
    x = F.normalize(torch.randn(300, 40))
    target = torch.stack([torch.rand(300) < 0.3, x[:, 0] > 0.1], -1).float()
    fit = fit_regressions(table_of(x, torch.zeros(300, 2, 1), target), torch.zeros(1))
    noise, signal = fit.weight.norm(dim=-1)
    assert noise < 3 < 20 < signal


def test_a_column_without_any_example_or_any_counter_example_stays_finite():
    target = torch.tensor([0.0, 1.0]).expand(30, 2)
    fit = fit_regressions(
        table_of(torch.randn(30, 3), torch.randn(30, 2, 1), target), torch.ones(1)
    )
    assert all(part.isfinite().all() for part in fit)
    assert fit.bias[0] < -2 < 2 < fit.bias[1]
