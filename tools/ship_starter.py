"""Make a finished run the starter model of its package: ``python tools/ship_starter.py RUN``.

Ship the relation model first: the starter captioner reads its edges, and carries no copy of it.
"""

import argparse
import json
import shutil
from dataclasses import replace
from pathlib import Path

from captioning import config as location
from captioning.config import CaptionConfig, GraphConfig
from relgraph.files import read_json, write_json
from relgraph.locating import locator
from relgraph.locating.config import LocatorConfig
from relgraph.relations import model
from relgraph.relations.config import RelationConfig
from relgraph.relations.labellers import load_labeller
from relgraph.runs.folder import Run
from relgraph.runs.settings import as_dict, load_config
from relgraph.runs.tensors import load_tensors, save_tensors
from relgraph.training.stage import RuntimeConfig


def ship(path: Path, settings: dict[str, str]) -> None:
    """Copy the model with fp16 weights, and without its own machine's paths and runtime."""
    task = read_json(path / "run.json")["task"]
    run = Run(path, task)
    config: RelationConfig | CaptionConfig | LocatorConfig
    if task == "relations":
        target, config = model.STARTER, load_config(RelationConfig, run.config, settings)
    elif task == "locating":
        target, config = locator.STARTER, load_config(LocatorConfig, run.config, settings)
    else:
        target = location.STARTER
        config = load_config(CaptionConfig, run.config, settings)
        if load_labeller(path / "labeller").name != load_labeller().name:
            raise SystemExit(f"{path}: was not trained with the starter relation model")
        config = replace(config, init=None, graph=GraphConfig("starter"), runtime=RuntimeConfig())
        config.steering.text.clear()
    terms = read_json(target / "terms.json")
    run.copy_model(target)
    write_json(target / "terms.json", terms)
    shutil.rmtree(target / "labeller", ignore_errors=True)
    starter = Run(target, task)
    if not isinstance(config, LocatorConfig):
        config.data.clear()
    for record in ("photos", "data"):  # which only resuming needs
        starter.write(record, None)
    if isinstance(config, RelationConfig):
        config.photos = None
        compact = json.dumps(run.read("labels"), separators=(",", ":"))
        (target / "labels.json").write_text(compact + "\n", "utf-8")
    starter.save_config(as_dict(config))
    save_tensors(starter.weights, {key: t.half() for key, t in load_tensors(run.weights).items()})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("flags", nargs=argparse.REMAINDER, help="such as --search.beam_size 5")
    arguments = parser.parse_args()
    words = [part for word in arguments.flags for part in word.removeprefix("--").split("=", 1)]
    ship(arguments.run, dict(zip(words[::2], words[1::2], strict=True)))
