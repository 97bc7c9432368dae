"""Exporting a captioner or a retriever, and the terms that it inherits."""

import copy
from dataclasses import replace
from pathlib import Path

from captioning.config import TASKS, CaptionConfig
from captioning.config.data import TaskConfig
from captioning.runs.inputs import RunInputs
from captioning.runs.location import locate
from relgraph.errors import InputError
from relgraph.files import as_path, expecting, read_json, write_json
from relgraph.io.terms import recorded_terms
from relgraph.labelling.labellers import MotifsLabeller
from relgraph.recipe import OWN_BOXES, PHOTOS
from relgraph.regions.config import OWL_VIT, SIGLIP, RegionSettings
from relgraph.regions.words import STARTER as OBJECT_MODELS
from relgraph.relations.export import add_relation_model
from relgraph.relations.model import SHIPPED
from relgraph.settings import RUN, load_task_config
from relgraph.training.config import RuntimeConfig
from relgraph.training.export import exporting
from relgraph.training.run import MODELS, Run, save_tensors, task_of

USES = {
    "captioning": "captioning caption PHOTO --model MODEL",
    "retrieval": "captioning search MODEL SENTENCE --photos DIR",
}


def export(run: str | Path, out: str | Path, *, overwrite: bool = False) -> None:
    """Write what using a model needs, with a card, as ``captioning export`` does.

    Args:
        run: A captioner's or a retriever's run.
        out: A new folder. It serves wherever the run does, and holds no photo's features and no
            path of this machine.
        overwrite: Write into a folder that is not empty, in place of any earlier export.
    """
    path = locate(run)
    if (task := task_of(path)) not in USES:
        raise InputError(f"{run}: holds a {task} model; use `relgraph export`")
    source = Run(path, task)
    model = RunInputs(source, load_task_config(TASKS, source.config))
    config, terms, use = copy.deepcopy(model.config), inherited_terms(model), USES[task]
    config.data, config.runtime = [], RuntimeConfig()  # type: ignore[attr-defined]
    if isinstance(config, CaptionConfig):
        config.search = replace(config.search, compile=False)  # it too suits only this machine
        config.init, config.steering.text, config.sentences.text = None, [], []
    used = [model.recipe.detector, model.recipe.backbone, SIGLIP if _object_models(model) else None]
    if model.recipe.source != PHOTOS or model.recipe.detector == OWN_BOXES:
        use = use.replace("PHOTO ", "--store STORE ").replace("--photos DIR", "--store STORE")
    with exporting(source, as_path(out), overwrite) as folder:
        regions = config.regions
        regions.detector, regions.backbone = map(folder.place, (regions.detector, regions.backbone))
        _add_faster_rcnn(folder.folder, regions)
        if isinstance(config, CaptionConfig) and (settings := config.model.decoders.get("lm")):
            name = str(settings["pretrained"])
            used.append(name if Path(name).is_absolute() else name.partition("@")[0])
            settings["pretrained"] = folder.place(name)
        if isinstance(model.labeller, MotifsLabeller):
            add_relation_model(folder, model.labeller.model, "labeller")
            config.graph.labeller = f"{RUN}labeller"
        elif not model.labeller or model.recipe.own_edges:
            config.graph.labeller = None
        folder.add_run(source, config, terms)
        folder.add_card(source, use, used, terms)


def _add_faster_rcnn(folder: Path, regions: RegionSettings) -> None:
    """Its files may also hold training's arguments, and a whole data set's annotations."""
    if regions.checkpoint:
        from relgraph.regions.faster_rcnn import read_checkpoint

        weights = read_checkpoint(Path(regions.checkpoint))
        save_tensors(folder / MODELS / "faster_rcnn.safetensors", weights)
        regions.checkpoint = f"{RUN}{MODELS}/faster_rcnn.safetensors"
    if regions.classes:
        content = read_json(path := Path(regions.classes))
        with expecting(path, "a list of class names, or a COCO file"):
            if not isinstance(content, list):
                rows = [{key: row[key] for key in ("id", "name")} for row in content["categories"]]
                content = {"categories": rows}
        write_json(folder / MODELS / "classes.json", content)
        regions.classes = f"{RUN}{MODELS}/classes.json"


def inherited_terms(model: RunInputs) -> list[str]:
    """Those of the run that it started from, and of the models that make its graphs."""
    terms = recorded_terms(model.run.path) or _of_unrecorded_start(model.run, model.config)
    if isinstance(model.labeller, MotifsLabeller):
        own = model.labeller.model.run
        weights = own.weights.read_bytes()  # an older run's copy has no record of its terms
        same = [p for p in SHIPPED.values() if (p / own.weights.name).read_bytes() == weights]
        terms += [term for folder in (own.path, *same) for term in recorded_terms(folder)]
    if _object_models(model):
        terms += recorded_terms(OBJECT_MODELS)
    return list(dict.fromkeys(terms))


def _of_unrecorded_start(run: Run, config: TaskConfig) -> list[str]:
    """An older run names the run that it started from, and no more."""
    init = getattr(config, "init", None)
    if not init or (run.path / "terms.json").exists():
        return []
    if init == "starter":
        return recorded_terms(locate(init))
    return ["It was tuned from another model, whose terms apply too."]


def _object_models(model: RunInputs) -> bool:
    """Whether the starter object models name its boxes, or give them attributes."""
    regions = model.regions
    named = (regions.detector, regions.names) == (OWL_VIT, None)
    return model.recipe.source == PHOTOS and (named or regions.attributes)
