import pytest
import torch
from torch import nn

from relgraph.training.config import StageConfig
from relgraph.training.run import Run, load_tensors


def test_the_best_weights_are_kept(toy, tmp_path):
    seen, run = toy(scores=[1, 3, 2]), Run(tmp_path / "run", "toy")
    torch.testing.assert_close(run.read_weights(), seen.weights[1], rtol=0, atol=0)
    assert [entry["val"]["score"] for entry in run.read_log()] == [1, 3, 2]


def test_without_validation_the_last_weights_are_kept(toy, tmp_path):
    seen = toy(scores=[None] * 3, patience=1)
    torch.testing.assert_close(Run(tmp_path / "run", "toy").read_weights(), seen.weights[2])


def test_each_epoch_takes_every_image_once_in_a_new_order(toy):
    batches = toy().batches
    epochs = [[n for batch in batches[start : start + 4] for n in batch] for start in (0, 4, 8)]
    assert all(sorted(epoch) == list(range(10)) for epoch in epochs)
    assert len(set(map(tuple, epochs))) == 3


def test_a_stage_starts_from_the_best_weights_of_the_one_before(toy, tmp_path):
    def no_gradient_in_scst(number, loss):
        return loss * (number <= 12)

    seen = toy(stages=("xe", "scst"), scores=[1, 3, 2, 0, 0, 0], on_step=no_gradient_in_scst)
    assert not seen.weights[1]["1.bias"].equal(seen.weights[2]["1.bias"])
    for folder in ("run", "run/stages/xe"):
        kept = load_tensors(tmp_path / folder / "weights.safetensors")
        torch.testing.assert_close(kept, seen.weights[1], rtol=0, atol=0)


@pytest.mark.parametrize("clip", [0.5, 1e6])
@pytest.mark.parametrize("accumulate", [1, 2, 5])
def test_steps_in_parts_equal_a_plain_loop_over_whole_batches(toy, accumulate, clip):
    settings = {"dropout": 0, "clip": clip, "weight_decay": 0.1, "warmup": 0, "decay": 0.5}
    whole = toy("whole", **settings)
    layer = nn.Linear(4, 2)
    layer.load_state_dict({key[2:]: value for key, value in whole.start.items()})
    groups = [{"params": [layer.weight]}, {"params": [layer.bias], "weight_decay": 0}]
    adam = torch.optim.AdamW(groups, weight_decay=0.1)
    for step, images in enumerate(whole.batches):
        x = torch.cat([whole.rows[n] for n in images])
        adam.zero_grad()
        ((layer(x) - 1).square().sum() / len(x)).backward()
        nn.utils.clip_grad_norm_(layer.parameters(), clip)
        for group in adam.param_groups:
            group["lr"] = 0.1 * 0.5 ** (step // 4)
        adam.step()

    parts = toy("parts", accumulate=accumulate, **settings)
    assert max(map(len, parts.batches)) == {1: 3, 2: 2, 5: 1}[accumulate]
    torch.testing.assert_close(parts.weights[-1], {"1.weight": layer.weight, "1.bias": layer.bias})


@pytest.mark.parametrize(
    ("scores", "epochs"), [([1, 3, 2, 2, 9, 9], 4), ([1, 0, 2, 0, 3, 0], 6), ([1] * 6, 3)]
)
def test_a_stage_ends_after_patience_epochs_without_a_gain(toy, scores, epochs):
    assert len(toy(scores=scores, epochs=6, patience=2).weights) == epochs
    assert not toy(scores=scores, epochs=6, patience=2).batches


def test_loader_workers_change_nothing(toy):
    alone, helped = toy("alone"), toy("helped", runtime={"workers": 1})
    assert not helped.batches
    torch.testing.assert_close(helped.weights, alone.weights, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("decay", "rates"),
    [(None, [0.5, 1, 1, 0.8536, 0.5, 0.1464]), (0.5, [0.5, 1, 1, 1, 0.5, 0.5])],
)
def test_schedule(decay, rates):
    config = StageConfig(epochs=3, lr=1, warmup=0.34, decay=decay)
    assert [config.rate(step, 2) for step in range(6)] == pytest.approx(rates, abs=1e-4)
