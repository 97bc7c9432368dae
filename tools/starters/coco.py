"""Which default names COCO's 80 classes go by, as tensors."""

from functools import cache

import torch
from torch import Tensor

from relgraph.language.coco import COCO_CLASSES, names_of_class
from relgraph.language.names import default_names


@cache
def class_names() -> tuple[Tensor, Tensor]:
    """Return which names always mean each class, and which may: both ``[80, names]``."""
    always, maybe = torch.zeros(2, len(COCO_CLASSES), len(default_names().names), dtype=torch.bool)
    for row, name in enumerate(COCO_CLASSES):
        for table, numbers in zip((always, maybe), names_of_class(name), strict=True):
            table[row, list(numbers)] = True
    return always, maybe
