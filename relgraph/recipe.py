"""The record of how regions were made, which every graph, store and run has.

It answers two questions: what describes a box, which a model depends on, and who found the box,
which it does not. So a model can read a user's boxes, an edited graph, and an older store.
"""

import json
import logging
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, Self

from relgraph.errors import InputError

log = logging.getLogger(__name__)

PHOTOS, IMPORTED, SYNTHETIC = "photos", "imported", "synthetic"
OWN_BOXES = "annotations"  # the `detector` of regions whose boxes the user gave
OWL_VIT = "google/owlvit-base-patch32"
TORCHVISION = "torchvision:"
FASTER_RCNNS = tuple(
    f"{TORCHVISION}fasterrcnn_{name}"
    for name in ("resnet50_fpn", "resnet50_fpn_v2", "mobilenet_v3_large_fpn")
)
STALE, REVISIONS, NAMER, TAUGHT = "stale", "revisions", "namer", "taught"
WEIGHT_KEYS = (REVISIONS, NAMER, TAUGHT)  # say which weights the settings stood for
FEATURE_KEYS = ("backbone", "grid")  # a recipe without them only finds boxes
OPTIONAL = ("names", "prompts", "rename", "without", "attributes")  # absent unless in use


@dataclass(frozen=True)
class Recipe:
    """Reads a recipe's JSON, such as ``graph.recipe``. An empty recipe is false.

    Regions from photos record a ``RegionConfig``'s fields, their hub models' ``revisions`` and
    any ``namer`` or ``taught`` names, and no ``source``. Imported features record ``name``,
    ``channels``, ``boxes`` and ``classes``, and synthetic scenes ``scenes``.
    """

    text: str = "{}"

    @classmethod
    def of(cls, **settings: object) -> Self:
        return cls(json.dumps(settings))

    @cached_property
    def settings(self) -> dict[str, Any]:
        return json.loads(self.text)

    def __getitem__(self, key: str) -> Any:
        return self.settings[key]

    def __bool__(self) -> bool:
        return bool(self.settings)

    @property
    def source(self) -> str:
        return self.settings.get("source", PHOTOS)

    @property
    def imported(self) -> bool:
        return self.source == IMPORTED

    @property
    def synthetic(self) -> bool:
        return self.source == SYNTHETIC

    @property
    def own_edges(self) -> str | None:
        """The set of edges that comes with these regions, in place of any labeller's."""
        return SYNTHETIC if self.synthetic else None

    # What describes a box

    @property
    def backbone(self) -> str | None:
        return self.settings.get("backbone")

    @property
    def grid(self) -> int | None:
        return self.settings.get("grid")

    @property
    def roi_pooled(self) -> bool:
        """Whether the features are a Faster R-CNN's, which depend on how it sees the photo."""
        return self.backbone in FASTER_RCNNS

    @property
    def stale(self) -> bool:
        """Whether a box has moved since it was described. Only a graph file's recipe says so."""
        return bool(self.settings.get(STALE))

    def without_features(self) -> Self:
        return self._without(*FEATURE_KEYS, STALE)

    def with_features_of(self, other: "Recipe") -> Self:
        """Return the record of these boxes once they are described in ``other``'s way."""
        kept = self._without("source", STALE).with_revisions(other.revisions)
        return self.of(**kept.settings | other._only(*other._feature_keys).settings)

    def same_features(self, found: "Recipe") -> bool:
        try:
            self.check_features("", found)
        except InputError:
            return False
        return True

    def check_features(self, where: object, found: "Recipe") -> None:
        """Refuse ``found`` if it describes boxes in another way, whoever found them."""
        if not self.backbone:
            return self.check_same(where, found)
        keys = self._feature_keys
        self._only(*keys).check_same(where, found._only(*keys, "source"))
        ours, theirs = (recipe.revisions.get(self.backbone) for recipe in (self, found))
        if ours and theirs and ours != theirs:
            _warn_of_revision(self.backbone, ours, theirs)

    @property
    def _feature_keys(self) -> list[str]:
        return [*FEATURE_KEYS, *(["checkpoint", "size", "square"] if self.roi_pooled else [])]

    # Who found a box

    @property
    def detector(self) -> str | None:
        return self.settings.get("detector")

    @property
    def names(self) -> list[str] | None:
        """The user's own names to look for."""
        return self.settings.get("names")

    @property
    def prompts(self) -> list[str] | None:
        """The words by which each of those is looked for."""
        return self.settings.get("prompts") or self.names

    @property
    def renamed(self) -> dict[str, str]:
        """The new name of each name that is changed."""
        return dict(entry.partition("=")[::2] for entry in self.settings.get("rename") or ())

    @property
    def expected_names(self) -> list[str]:
        """The user's own names to look for, as boxes will have them."""
        dropped = self.settings.get("without") or ()
        return [self.renamed.get(name, name) for name in self.names or () if name not in dropped]

    @cached_property
    def meanings(self) -> dict[str, str]:
        """What the detector took each of the user's own names for, where that is one thing."""
        prompts = dict(zip(self.names or (), self.prompts or (), strict=False))
        sources = Counter(self.renamed.values())
        olds = {new: old for old, new in self.renamed.items() if sources[new] == 1}
        return prompts | {new: prompts.get(old, old) for new, old in olds.items()}

    @property
    def taught(self) -> list[str]:
        """The names that were found as ``relgraph teach`` learnt them."""
        found = self.settings.get(TAUGHT)
        return found if isinstance(found, list) else []

    def with_taught(self, names: Iterable[str]) -> Self:
        called = [self.renamed.get(name.lower(), name) for name in names]
        return self.of(**self.settings | {TAUGHT: called})

    @property
    def namer(self) -> str | None:
        """The digest of the namer that chose and named the boxes. Older recipes have none."""
        return self.settings.get(NAMER)

    def with_namer(self, digest: str) -> Self:
        return self.of(**self.settings | {NAMER: digest})

    @property
    def has_boxes(self) -> bool:
        """False for features that were imported without boxes."""
        return self.settings.get("boxes") is not False

    # Both

    @property
    def revisions(self) -> dict[str, str]:
        """The commit of each hub model that was used. Older recipes have none."""
        found = self.settings.get(REVISIONS)
        return found if isinstance(found, dict) else {}

    def with_revisions(self, revisions: Mapping[str, str]) -> Self:
        joined = {**self.revisions, **revisions}
        return self.of(**self.settings | {REVISIONS: joined}) if joined else self

    def without_revisions(self) -> Self:
        """Return the settings alone, without which weights they stood for."""
        return self._without(*WEIGHT_KEYS)

    def check_same(self, where: object, found: "Recipe") -> None:
        """Refuse ``found`` if it was made in another way, and name what differs."""
        if found.imported != self.imported:
            ours, theirs = (IMPORTED, "extracted") if found.imported else ("extracted", IMPORTED)
            raise InputError(
                f"{where}: its regions were {ours}, and cannot stand in for {theirs} ones"
            )
        differences = [
            f"{key} is {found.settings.get(key)!r:.200}, not {value!r:.200}"
            for key, value in (dict.fromkeys(OPTIONAL) | self.settings).items()
            if found.settings.get(key) != value and key not in WEIGHT_KEYS
        ]
        if differences:
            raise InputError(
                f"{where}: its regions were made with other settings ({'; '.join(differences)})"
            )

    def require_photos_fit(self, where: object) -> None:
        """Refuse photos in place of regions that cannot be made from a photo alone."""
        if self.synthetic:
            raise InputError(f"{where}: was trained on synthetic scenes, and cannot read photos")
        if self.imported:
            kind, command = "imported features", "relgraph import"
        elif self.detector == OWN_BOXES:
            kind, command = "your own boxes", "relgraph extract --boxes"
        else:
            return
        raise InputError(
            f"{where}: photos cannot stand in for {kind}, which this model reads; "
            f"give only --store, with a store made by `{command}`"
        )

    def _without(self, *keys: str) -> Self:
        return self.of(**{key: value for key, value in self.settings.items() if key not in keys})

    def _only(self, *keys: str) -> Self:
        return self.of(**{key: self.settings.get(key) for key in keys})


@cache  # once, however many graphs there are
def _warn_of_revision(model: str, ours: str, theirs: str) -> None:
    """Warn of another revision. It is no error: editing a model's card makes one too."""
    message = "these features are from revision %.7s of %s, and the model learnt on %.7s"
    log.warning(message, theirs, model, ours)
