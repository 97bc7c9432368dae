"""Measure the studio's Find at several thresholds, for names that a photo has and lacks.

python tools/measure_find.py instances_val.json PHOTOS
"""

import json
import random
import sys
from collections import defaultdict
from pathlib import Path

import torch

from captioning import Captioner
from captioning.web.inspection import Inspection
from relgraph.geometry import iou
from relgraph.io.photos import open_photo

PHOTOS, ABSENT = 60, 5  # the second is of names, for each photo
THRESHOLDS = (0.02, 0.03, 0.05, 0.07, 0.1, 0.15, 0.2)


def main(instances: Path, photos: Path) -> None:
    coco, chance = json.loads(instances.read_text()), random.Random(0)
    names = {category["id"]: category["name"] for category in coco["categories"]}
    truth = defaultdict[int, dict[str, list[list[float]]]](dict)
    for row in coco["annotations"]:
        x, y, width, height = row["bbox"]
        boxes = truth[row["image_id"]].setdefault(names[row["category_id"]], [])
        boxes.append([x, y, x + width, y + height])

    extractor, present, absent = Captioner.load().extractor, [], []
    for image in chance.sample(coco["images"], PHOTOS):
        seen = Inspection(extractor, open_photo(photos / image["file_name"]))
        size, own = torch.tensor([image["width"], image["height"]]).tile(2), truth[image["id"]]
        for name, boxes in own.items():
            places, true = seen.find(name, min(THRESHOLDS)), torch.tensor(boxes)
            right = [score for box, score in places if iou(box[None] * size, true).max() >= 0.5]
            present.append(max(right, default=0))
        for name in chance.sample(sorted(set(names.values()) - set(own)), ABSENT):
            absent.append(max((score for _, score in seen.find(name, min(THRESHOLDS))), default=0))

    print(f"threshold, right place for {len(present)} present, any place for {len(absent)} absent")
    for threshold in THRESHOLDS:
        shares = (sum(s >= threshold for s in scores) / len(scores) for scores in (present, absent))
        print(threshold, *(f"{share:.0%}" for share in shares), sep="\t")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
