"""Boxes that are given in Python: as plain numbers, or as another library's detector returns them.

supervision, Ultralytics and transformers are known by their results' fields, and never imported.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from relgraph.errors import InputError
from relgraph.files import WRONG_CONTENT
from relgraph.geometry import as_boxes
from relgraph.io.annotations import SHARES, misfit, warn_of_misfit
from relgraph.language.names import default_numbering
from relgraph.numbering import UNKNOWN, numbered

Size = tuple[float, float]
ClassNames = Mapping[Any, str] | Sequence[str]
"""The name of each class number."""

_ACCEPTED = (
    "give boxes of shape [k, 4], supervision's Detections, Ultralytics' Results, or what a "
    "detection pipeline or a post_process function of transformers returns"
)


@dataclass(frozen=True)
class GivenBoxes:
    """One image's checked boxes. ``score`` is ``None`` for those that a person drew."""

    size: Size
    xyxy: Tensor
    label: Tensor
    classes: tuple[str, ...]
    score: Tensor | None


@dataclass(frozen=True)
class _Fields:
    """What a result holds, unchecked. A column is a list, an array, a tensor or ``None``."""

    xyxy: Any
    names: Any = None
    numbers: Any = None
    scores: Any = None
    id2label: ClassNames | None = None
    size: Size | None = None


def read_given_boxes(
    given: object,
    labels: object = None,
    size: Size | None = None,
    *,
    scores: object = None,
    id2label: ClassNames | None = None,
    photo_size: Size | None = None,
) -> GivenBoxes:
    """Read ``graph_from_boxes``' arguments. Names and scores that are given replace a result's."""
    try:
        result = _fields_of(given)
        fields = result or _Fields(given)
        xyxy = as_boxes(_as_list(fields.xyxy))
    except InputError:
        raise
    except WRONG_CONTENT as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        kind = type(given).__name__
        raise InputError(f"cannot read boxes from this {kind} ({cause}); {_ACCEPTED}") from error
    if labels is not None:
        fields = replace(fields, names=None, numbers=labels)
    names = _names(fields, id2label, len(xyxy))
    label, classes = numbered([name for name in names if name.strip()], default_numbering().classes)
    named = torch.tensor([bool(name.strip()) for name in names], dtype=torch.bool)
    label = torch.full((len(names),), UNKNOWN).masked_scatter(named, label)

    size = _size(size, fields.size, photo_size)
    if result and misfit(xyxy.tolist(), size) == SHARES:
        raise InputError(f"{SHARES}; in transformers, give the post_process function target_sizes")
    warn_of_misfit("graph_from_boxes", xyxy.tolist(), size)
    score = _scores(fields.scores if scores is None else scores, len(xyxy))
    return GivenBoxes(size, xyxy, label, classes, score)


def _fields_of(given: Any) -> _Fields | None:
    """Read a detector's result, or a list of one. Return ``None`` for anything else."""
    if hasattr(given, "orig_shape"):
        return _of_ultralytics(given)
    if hasattr(given, "xyxy") and hasattr(given, "class_id"):
        return _of_supervision(given)
    if isinstance(given, Mapping):
        return _of_post_process(given)
    if not (isinstance(given, list | tuple) and given):
        return None
    if isinstance(given[0], Mapping) and "box" in given[0]:
        return _of_pipeline(given)
    first = _Fields([]) if isinstance(given[0], list) and not given[0] else _fields_of(given[0])
    if first and len(given) > 1:
        raise InputError(f"these are the results of {len(given)} images; give one at a time")
    return first


def _of_ultralytics(result: Any) -> _Fields:
    """Read ``Results``, or its ``boxes``. An oriented box gives the upright one around it."""
    parts = [result] if hasattr(result, "xyxy") else [result.boxes, result.obb]
    if (boxes := next((part for part in parts if part is not None), None)) is None:
        raise InputError("this Ultralytics result has no boxes, as a classifier's has none")
    height, width = result.orig_shape
    names = getattr(result, "names", None)
    return _Fields(boxes.xyxy, None, boxes.cls, boxes.conf, names, (width, height))


def _of_supervision(found: Any) -> _Fields:
    return _Fields(found.xyxy, found.data.get("class_name"), found.class_id, found.confidence)


def _of_post_process(found: Mapping[str, Any]) -> _Fields:
    names = found.get("text_labels")
    # Grounding DINO repeats its names as `labels`, and warns whoever reads those.
    numbers = dict(found.items()).get("labels")
    return _Fields(found["boxes"], names, numbers, found.get("scores"))


def _of_pipeline(rows: Sequence[Mapping[str, Any]]) -> _Fields:
    xyxy = [[row["box"][side] for side in ("xmin", "ymin", "xmax", "ymax")] for row in rows]
    return _Fields(xyxy, [row["label"] for row in rows], scores=[row["score"] for row in rows])


def _as_list(values: Any) -> Any:
    """Copy tensors and arrays into lists, whatever their type, device and gradient."""
    if isinstance(values, list | tuple):
        return list(map(_as_list, values))
    return values.tolist() if hasattr(values, "tolist") else values


def _column(values: object, kind: str, count: int) -> list[Any]:
    if not isinstance(listed := _as_list(values), Sequence) or isinstance(listed, str):
        raise InputError(f"{kind} must be a list with one for each box, not {values!r:.60}")
    if len(listed) != count:
        raise InputError(f"there are {count} boxes but {len(listed)} {kind}")
    return list(listed)


def _names(fields: _Fields, id2label: ClassNames | None, count: int) -> list[str]:
    """Name each box. The caller's ``id2label`` comes before any names that the result has."""
    by_number = fields.numbers is not None and (id2label is not None or fields.names is None)
    labels = fields.numbers if by_number else fields.names
    if not count and (labels is None or fields.names is not None):
        return []  # Grounding DINO gives one blank name when it finds nothing
    if labels is None:
        raise InputError("these boxes have no names; give labels=, with a name for each")
    table = fields.id2label if id2label is None else id2label
    return [_name(label, table) for label in _column(labels, "labels", count)]


def _name(label: object, id2label: ClassNames | None) -> str:
    if isinstance(label, str):
        return label
    if not (isinstance(label, int | float) and float(label).is_integer()):
        raise InputError(f"a label must be a name or a class number, not {label!r:.60}")
    number = int(label)
    if id2label is None:
        raise InputError(
            f"the labels are class numbers, such as {number}; give their names as id2label=, "
            "such as model.config.id2label"
        )
    table: Mapping[Any, str] = (
        id2label if isinstance(id2label, Mapping) else dict(enumerate(id2label))
    )
    name = table.get(number, table.get(str(number)))  # the keys of a JSON file are texts
    if not isinstance(name, str):
        raise InputError(f"id2label has no name for class {number}")
    return str(name)


def _scores(values: object, count: int) -> Tensor | None:
    if values is None:
        return None
    for box, score in enumerate(scores := _column(values, "scores", count)):
        if not (isinstance(score, Real) and 0 <= float(score) <= 1):
            raise InputError(f"box {box} has the score {score!r:.60}, which is not between 0 and 1")
    return torch.tensor(scores, dtype=torch.float32)


def _size(given: Size | None, of_result: Size | None, of_photo: Size | None) -> Size:
    """Choose the size that the boxes go by. The photo comes last: it may be a resized copy."""
    size = next((size for size in (given, of_result, of_photo) if size is not None), None)
    if size is None:
        raise InputError("the image's size is not known; give size=(width, height), or photo=")
    if len(size) != 2 or not all(0 < side < math.inf for side in size):
        raise InputError(f"size must be a width and a height above 0, not {size}")
    if of_result and tuple(size) != of_result:
        raise InputError(f"size is {size}, but the result's width and height are {of_result}")
    return size
