"""An exported model's card: how to use it, its scores, and the terms that it inherits."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import yaml

from relgraph import __version__
from relgraph.files import read_json
from relgraph.intervals import FEW_IMAGES
from relgraph.training.checkpoint import read_position
from relgraph.training.run import Run
from relgraph.training.seen import validation_images

TITLES = {"captioning": "A captioner", "retrieval": "A retriever", "relations": "A relation model"}
SHOWN = {
    "CIDEr_before": "CIDEr-D before tuning",
    "CIDEr": "CIDEr-D",
    "Bleu_4": "BLEU-4",
    "ROUGE_L": "ROUGE-L",
    "text_to_image_R@1": "text to image, R@1",
    "image_to_text_R@1": "image to text, R@1",
    "recall": "recall",
    "mean_recall": "mean recall",
}


def best_scores(run: Run) -> dict[str, Any]:
    """The validation scores of the run's weights and, if it is known, the number of ``images``."""
    if (run.path / "scores.json").exists():  # it is an export itself
        return run.read("scores")
    if not run.checkpoint.exists():
        return {}
    position = read_position(run.checkpoint)
    epochs = {(entry["stage"], entry["epoch"]): entry["val"] for entry in run.read_log()}
    scores = dict(epochs.get((position.stage, position.best_epoch), {}))
    images = validation_images(run)
    before = run.read("before")["CIDEr"] if (run.path / "before.json").exists() else []
    if scores and before and len(before) == images:  # else they are not of the same images
        scores["CIDEr_before"] = fmean(before)
    return scores | {"images": images} if scores and images else scores


def write_card(
    folder: Path,
    task: str,
    use: str,
    scores: Mapping[str, Any],
    models: Sequence[str],
    terms: Sequence[str],
) -> None:
    """Write ``README.md``, with the metadata that the Hugging Face hub reads."""
    about: dict[str, Any] = {"library_name": "relgraph", "tags": [task, "scene-graph"]}
    if any("non-commercial" in term for term in terms):
        about |= {"license": "other", "license_name": "non-commercial-research"}
    if (folder / "plugins.json").exists():
        files = dict.fromkeys(read_json(folder / "plugins.json").values())
        use += "".join(f" --plugin {file}" for file in files)
        use += "\n\nThe plug-in's code is not in this folder; ask its author for it."
    needs = [f"It needs the pretrained model `{model}`, whose licence applies." for model in models]
    own = "The terms of the data that it was trained on apply. They are not recorded here."
    parts = [
        f"---\n{yaml.safe_dump(about, sort_keys=False)}---",
        f"# {TITLES[task]}",
        f"Exported by relgraph {__version__}. MODEL is this folder, or its name on the hub:",
        f"    {use}",
        "## Scores",
        _table(scores),
        "## Terms",
        "\n".join(f"- {term}" for term in (*terms, *needs, own)),
    ]
    (folder / "README.md").write_text("\n\n".join(parts) + "\n", "utf-8")


def _table(scores: Mapping[str, Any]) -> str:
    rows = [
        f"| {title} | {100 * scores[key]:.1f} |" for key, title in SHOWN.items() if key in scores
    ]
    if not rows:
        return "None were recorded."
    images = scores.get("images")
    if images:
        title = (
            f"On the {images} validation image{'' if images == 1 else 's'} that chose its weights."
        )
        title += " That is too few for a reliable score." if images < FEW_IMAGES else ""
    else:
        title = "On the validation images that chose its weights. Their number was not recorded, "
        title += "and may be too few for a reliable score."
    return "\n".join([title, "", "| | score |", "| --- | --: |", *rows])
