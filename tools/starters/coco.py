"""Which default names COCO's 80 classes go by."""

from functools import cache

import torch
from torch import Tensor

from relgraph.language.names import default_names
from relgraph.relations.model import COCO_CLASSES

CLASSES = COCO_CLASSES.split(", ")
# Beside its own: the names of things that COCO always marks as the class and, after a semicolon,
# of those that it sometimes does.
OTHER_NAMES = {
    "person": "man, woman, boy, girl, child, baby",
    "bicycle": "; tricycle",
    "car": "taxi, police car, race car, limousine; jeep, van",
    "motorcycle": "dirt bike; scooter",
    "airplane": "seaplane",
    "bus": "school bus, double-decker bus",
    "train": "; tram, subway",
    "truck": "pickup truck, fire truck, tow truck, garbage truck, food truck; van, ambulance, jeep",
    "boat": "sailboat, ship, yacht, ferry, rowboat, speedboat, barge; canoe, kayak, raft",
    "bird": "duck, goose, swan, seagull, pigeon, parrot, owl, eagle, hawk, crow, peacock, penguin, "
    "flamingo, pelican, heron, ostrich; chicken, turkey",
    "cow": "bull",
    "sheep": "; goat",
    "bear": "polar bear, panda",
    "handbag": "; bag",
    "tie": "bow tie",
    "suitcase": "; briefcase",
    "sports ball": "ball, soccer ball, football, baseball, tennis ball, volleyball; basketball",
    "cup": "mug; glass, coffee, drink",
    "wine glass": "; glass, wine",
    "bottle": "water bottle, wine bottle; jar, beer",
    "sandwich": "; hamburger",
    "cake": "; cupcake",
    "chair": "armchair, office chair, rocking chair; high chair, beach chair, stool, seat",
    "potted plant": "; plant, flower pot",
    "bed": "bunk bed; mattress, crib",
    "dining table": "; table, picnic table",
    "toilet": "; urinal",
    "tv": "; monitor",
    "laptop": "; computer",
    "remote": "; game controller",
    "oven": "stove",
    "clock": "alarm clock",
    "teddy bear": "; stuffed animal",
}


@cache
def class_names() -> tuple[Tensor, Tensor]:
    """Return which names always mean each class, and which may: both ``[80, names]``."""
    numbers = default_names().numbers
    always, maybe = torch.zeros(2, len(CLASSES), len(default_names().names), dtype=torch.bool)
    for row, name in enumerate(CLASSES):
        sure, _, unsure = OTHER_NAMES.get(name, "").partition(";")
        for table, listed in ((always, f"{name},{sure}"), (maybe, f"{name},{sure},{unsure}")):
            words = (word.strip() for word in listed.split(","))
            table[row, [numbers[word] for word in words if word and word != "sports ball"]] = True
    return always, maybe
