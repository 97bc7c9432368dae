"""Which default names COCO's 80 classes go by."""

from functools import cache

from relgraph.language.names import listed_number

_CLASSES = (
    "person, bicycle, car, motorcycle, airplane, bus, train, truck, boat, traffic light, "
    "fire hydrant, stop sign, parking meter, bench, bird, cat, dog, horse, sheep, cow, elephant, "
    "bear, zebra, giraffe, backpack, umbrella, handbag, tie, suitcase, frisbee, skis, snowboard, "
    "sports ball, kite, baseball bat, baseball glove, skateboard, surfboard, tennis racket, "
    "bottle, wine glass, cup, fork, knife, spoon, bowl, banana, apple, sandwich, orange, broccoli, "
    "carrot, hot dog, pizza, donut, cake, chair, couch, potted plant, bed, dining table, toilet, "
    "tv, laptop, mouse, remote, keyboard, cell phone, microwave, oven, toaster, sink, "
    "refrigerator, book, clock, vase, scissors, teddy bear, hair drier, toothbrush"
)
COCO_CLASSES = _CLASSES.split(", ")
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
def names_of_class(name: str) -> tuple[frozenset[int], frozenset[int]]:
    """Return the numbers of the default names that always mean a class, and of all that may.

    A class that is not COCO's goes by its own name alone.
    """
    sure, _, unsure = OTHER_NAMES.get(name, "").partition(";")
    always, maybe = (
        frozenset(n for word in words.split(",") if (n := listed_number(word.strip())) is not None)
        for words in (f"{name},{sure}", unsure)
    )
    return always, always | maybe
