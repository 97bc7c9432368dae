"""The settings that decide which regions a photo gets. Filled in, they become a recipe."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Self

from relgraph.errors import InputError, require_positive, require_share
from relgraph.files import real_path
from relgraph.recipe import (
    FASTER_RCNNS,
    FEATURE_KEYS,
    OPTIONAL,
    OWL_VIT,
    OWN_BOXES,
    TORCHVISION,
    Recipe,
)
from relgraph.regions.aliases import Aliases, listed, names_and_prompts, renamings, tidy_names
from relgraph.runs.settings import override

DETR = "facebook/detr-resnet-50"
SIGLIP = "google/siglip-base-patch16-224"
MODEL_TYPES = {OWL_VIT: "owlvit", SIGLIP: "siglip", DETR: "detr", OWN_BOXES: OWN_BOXES}
PROMPTED = ("owlvit", "owlv2")  # the model types that look for any names
NAME_KEYS = ("names", "rename", "without")  # each has a flag of its own

Preset = Literal["open", "fast", "detr"]
DEFAULT_PRESET: Preset = "open"
_COLUMNS = ("detector", "size", "square", "min_score", "max_overlap", "max_boxes", "attributes")
_PRESETS = {
    "open": (OWL_VIT, 512, True, 0.03, 0.6, 12, True),
    "fast": (OWL_VIT, 384, True, 0.03, 0.6, 12, True),
    "detr": (DETR, 320, True, 0.3, 0.6, 10, False),
}
PRESETS: dict[str, dict[str, Any]] = {
    name: dict(zip(_COLUMNS, row, strict=True)) for name, row in _PRESETS.items()
}
DETR_WITHOUT_FEATURES = {"size": 640, "square": False, "min_score": 0.8, "max_boxes": 20}
# For naming imported boxes. It finds many, since one that matches nothing does no harm.
MATCHING = PRESETS["detr"] | DETR_WITHOUT_FEATURES | {"min_score": 0.3, "max_boxes": 100}
FEATURES = {"backbone": SIGLIP, "grid": 3}  # with every preset
PROMPTED_MIN_SCORE = 0.07  # on the detector's own scale; the presets' is on the namer's


@dataclass
class RegionConfig:
    """How boxes are found and described. :meth:`recipe` fills in what is left unset."""

    preset: Preset | None = None
    """`open`: OWL-ViT, for any object. `fast`: the same, smaller. `detr`: COCO's 80 classes."""
    detector: str | None = None
    """An object detector: a Hugging Face name, a folder, or `torchvision:fasterrcnn_...`."""
    size: int | None = None
    """The detector sees the photo at about size x size pixels."""
    square: bool | None = None
    """Make the photo a square instead of keeping its shape."""
    min_score: float | None = None
    """Keep boxes that score above this."""
    max_overlap: float | None = None
    """Of two boxes with a higher IoU, whatever their classes, keep the better one."""
    max_boxes: int | None = None
    """Keep at most this many boxes, the best first."""
    checkpoint: str | None = None
    """Weights for the Faster R-CNN, in place of torchvision's."""
    classes: str | None = None
    """A JSON file that names the checkpoint's classes: a list, or COCO's `categories`."""
    names: list[str] | None = None
    """What a text-prompted detector looks for, in place of the default list."""
    prompts: list[str] | None = None
    """For each of the `names`, the words that it is looked for by; by default, the name itself."""
    rename: list[str] | None = None
    """Call what is found by another name: `picture=poster`."""
    without: list[str] | None = None
    """Leave out the boxes that are found with these names."""
    attributes: bool | None = None
    """Give boxes their colour, material, size, age and action, where the model is sure."""
    backbone: str | None = None
    """A vision transformer, named as the detector is; or a Faster R-CNN, for ROI features."""
    grid: int | None = None
    """Also describe grid x grid cells, which cover what the detector has no class for."""

    def __post_init__(self) -> None:
        if self.preset not in (None, *PRESETS):
            raise InputError(f"preset must be one of {', '.join(PRESETS)}, not {self.preset!r}")
        require_positive(self, "size", "max_boxes")
        require_positive(self, "grid", or_zero=True)
        require_share(self, "min_score", "max_overlap")

    @classmethod
    def parse(
        cls,
        regions: Mapping[str, object] | None,
        *,
        preset: Preset | None = None,
        names: Aliases | None = None,
        rename: Aliases | None = None,
        without: Sequence[str] | None = None,
        boxes: Sequence[Path] | None = None,
        refuse: Collection[str] = (),
    ) -> Self:
        """Join ``--regions.KEY`` with the flags for names and boxes, and ``refuse`` some keys."""
        config = override(cls(preset), regions, "regions")
        if unused := [key for key in config.given() if key in refuse]:
            raise InputError(f"--regions.{unused[0]} has no effect here; leave it out")
        if names is not None:
            config.names, config.prompts = names_and_prompts(names)
        if rename is not None:
            config.rename = renamings(rename)
        if without is not None:
            config.without = listed(without, "without")
        if not boxes:
            return config
        for key in ("preset", "detector", "min_score", "max_overlap", "max_boxes", *NAME_KEYS):
            if key in config.given():
                flag = f"--{key}" if key in NAME_KEYS else f"--regions.{key}"
                raise InputError(f"--boxes replaces the detector, so leave out {flag}")
        return replace(config, detector=OWN_BOXES)

    @classmethod
    def from_recipe(cls, recipe: Recipe) -> Self:
        """Return the config that gives every setting as the recipe has it."""
        settings: dict[str, Any] = {"attributes": False} | recipe.without_revisions().settings
        return cls(**settings)

    def given(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if value is not None}

    def recipe(self, opened: Recipe | None = None, *, features: bool = True) -> Recipe:
        """Fill in what is unset, and check the result.

        It comes from the preset that is named, else from the recipe of the store or run that is
        being ``opened``, else from ``DEFAULT_PRESET``. Without ``features`` there is no backbone.
        """
        given = self.given()
        preset = given.pop("preset", None)
        defaults = PRESETS["detr"] | (FEATURES if features else DETR_WITHOUT_FEATURES)
        if opened and not preset:
            defaults |= opened.without_revisions().settings
        elif given.keys() | set(OPTIONAL) >= defaults.keys():  # as a run records them
            if preset and self.detector != PRESETS[preset]["detector"]:
                raise InputError(
                    f"the preset {preset} has nothing to set, since the config gives every "
                    "`regions` setting, as a run's does; leave it out, and give a --store that "
                    "was extracted with it"
                )
        else:
            defaults |= self._preset_settings()
        return _checked_recipe(RegionConfig(**defaults | given), features)

    def filled(self, opened: Recipe | None = None, *, features: bool = True) -> Self:
        """Return a copy with the values that :meth:`recipe` gives to what is unset."""
        return replace(self.from_recipe(self.recipe(opened, features=features)), preset=self.preset)

    def _preset_settings(self) -> dict[str, Any]:
        """Return what differs from ``detr``, which a detector with fixed classes starts from.

        Sizes and scores mean something else to each detector.
        """
        prompted = self.detector is None or is_prompted(self.detector)
        preset = self.preset or (DEFAULT_PRESET if prompted else "detr")
        settings = {} if preset == "detr" else dict(PRESETS[preset])
        if prompted and self.detector not in (None, OWL_VIT):
            size = _model_config(str(self.detector)).vision_config.image_size
            settings |= {"size": size, "min_score": PROMPTED_MIN_SCORE}
        elif self.names is not None and preset != "detr":
            settings["min_score"] = PROMPTED_MIN_SCORE
        return settings


def _checked_recipe(config: RegionConfig, features: bool) -> Recipe:
    """Record a complete config, with one spelling of each file and name."""
    config.detector, config.backbone = (
        model and located(model) for model in (config.detector, config.backbone)
    )
    config.checkpoint, config.classes = (
        file and _located_file(Path(file)) for file in (config.checkpoint, config.classes)
    )
    if config.names is not None:
        config.names, config.prompts = tidy_names(config.names, config.prompts)
    elif config.prompts:
        raise InputError("prompts need names; give both at once, as in --names deck=skateboard")
    config.rename = config.rename and renamings(config.rename)
    config.without = config.without and listed(config.without, "without")
    faster_rcnns = {config.detector, config.backbone} & set(FASTER_RCNNS)
    if len(faster_rcnns) > 1:
        raise InputError("the detector and the backbone cannot be two different Faster R-CNNs")
    if (config.checkpoint or config.classes) and not faster_rcnns:
        raise InputError(
            "checkpoint and classes belong to a Faster R-CNN; "
            f"set detector to one of {', '.join(FASTER_RCNNS)}"
        )
    unused = {"preset", *(key for key in OPTIONAL if not getattr(config, key))}
    recipe = Recipe.of(**{key: value for key, value in vars(config).items() if key not in unused})
    return recipe if features else recipe.without_features()


def matching_recipe(regions: Mapping[str, object] | None) -> Recipe:
    """Return the settings of ``relgraph import --classes detector``."""
    given = RegionConfig.parse(regions, refuse=("preset", *FEATURE_KEYS)).given()
    settings: dict[str, Any] = MATCHING | given
    return RegionConfig(**settings).recipe(features=False)


def model_type(model: str) -> str:
    """Return the ``library`` of ``library:name``, or else the type in the model's config."""
    if (library := re.match(r"([a-z_]{2,}):", model)) and not Path(model).exists():
        return library[1]
    return MODEL_TYPES.get(model) or _model_config(model).model_type


def is_prompted(detector: str) -> bool:
    return model_type(detector) in PROMPTED


def _model_config(model: str) -> Any:
    from relgraph.regions.pretrained import model_config  # slow to import

    return model_config(model)


def located(model: str) -> str:
    """Return a model's name as it is recorded. A folder's works from any directory."""
    if model.startswith(TORCHVISION) and model not in FASTER_RCNNS:
        raise InputError(f"{model}: not one of {', '.join(FASTER_RCNNS)}")
    return str(Path(model).resolve()) if model != OWN_BOXES and Path(model).is_dir() else model


def _located_file(file: Path) -> str:
    """Resolve a path, unless it is a hub link whose target lacks the suffix that tells a format."""
    real = real_path(file)
    return str(file.absolute() if file.suffix == ".safetensors" != real.suffix else real)
