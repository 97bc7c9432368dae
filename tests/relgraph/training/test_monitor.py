"""Which epoch's weights a user's own task keeps."""

import pytest
import torch
from torch import nn

from relgraph import InputError
from relgraph.training import Stage, StageConfig, Term, fit


class Shrinking(nn.Module):
    def __init__(self, size=1):
        super().__init__()
        self.value = nn.Parameter(torch.ones(size))

    def forward(self, batch):
        square = self.value.square().sum()
        return {"error": Term(square, 1), "size": Term(square, 1, weight=0)}


def kept(run, epochs=3, size=1, **judged):
    model, config = Shrinking(size), StageConfig(epochs=epochs, lr=0.1)
    validation = {"val_images": 1, "load_val_batch": torch.tensor}
    fit([Stage("xe", config, model, model, 1, torch.tensor, **validation, **judged)], run)
    return model.value.item()


def test_a_term_that_is_minimised_is_best_when_low_whatever_its_name(tmp_path):
    last, first = kept(tmp_path / "a"), kept(tmp_path / "b", monitor="size")
    assert last < first == pytest.approx(0.9)
    assert kept(tmp_path / "c", monitor="error") == last
    assert kept(tmp_path / "d", monitor="error", mode="max") == first


def test_a_run_goes_on_only_by_the_same_score_and_with_the_same_model(tmp_path):
    kept(tmp_path, monitor="size")
    with pytest.raises(InputError, match="highest size, and cannot go on by the lowest loss"):
        kept(tmp_path, 4)
    with pytest.raises(InputError, match="size mismatch for value"):
        kept(tmp_path, 4, size=2, monitor="size")
    assert kept(tmp_path, 4, monitor="size") == pytest.approx(0.9)


def test_the_first_weights_stay_unless_an_epoch_does_as_well(tmp_path, caplog):
    assert kept(tmp_path / "a", validate_first=True) == kept(tmp_path / "b")
    assert "began with" not in caplog.text
    for epochs in (3, 4):
        assert kept(tmp_path / "c", epochs, monitor="size", validate_first=True) == 1
    assert "began with" in caplog.text


def test_epochs_of_a_refused_command_can_be_taken_back(tmp_path):
    before = kept(tmp_path / "a")
    with pytest.raises(InputError, match="cannot go on"):
        kept(tmp_path / "a", 1000, monitor="size")
    with pytest.raises(InputError, match="give 3 or more"):
        kept(tmp_path / "a", 2)
    assert kept(tmp_path / "a") == before == kept(tmp_path / "b")
    assert kept(tmp_path / "a", 5) == kept(tmp_path / "b", 5) < before
    with pytest.raises(InputError, match="give 5 or more"):
        kept(tmp_path / "a", 4)
