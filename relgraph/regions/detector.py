"""Photo to boxes, classes and scores."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor
from torchvision.ops import clip_boxes_to_image, nms
from transformers import AutoModelForObjectDetection

from relgraph.geometry import sides
from relgraph.regions.config import DetectorConfig
from relgraph.regions.pretrained import load_pretrained


class Detections(NamedTuple):
    xyxy: Tensor
    label: Tensor
    score: Tensor


class Detector:
    """A frozen, pretrained object detector."""

    def __init__(self, config: DetectorConfig, device: torch.device) -> None:
        self.config = config
        model, self.processor = load_pretrained(AutoModelForObjectDetection, config.detector)
        self.model = model.to(device, memory_format=torch.channels_last)
        names = model.config.id2label
        self.classes = tuple(names.get(label, "N/A") for label in range(max(names) + 1))

    @torch.no_grad()
    def __call__(self, photos: Sequence[Image.Image]) -> list[Detections]:
        if self.config.square:
            return self._detect(photos)
        return [self._detect([photo])[0] for photo in photos]  # padding would change the boxes

    def _detect(self, photos: Sequence[Image.Image]) -> list[Detections]:
        resized = [
            photo.resize(self._input_size(photo), Image.Resampling.BICUBIC) for photo in photos
        ]
        inputs = self.processor(images=resized, do_resize=False, do_pad=False, return_tensors="pt")
        pixels = inputs["pixel_values"].to(self.model.device, memory_format=torch.channels_last)
        found = self.processor.post_process_object_detection(
            self.model(pixel_values=pixels),
            threshold=self.config.min_score,
            target_sizes=[(photo.height, photo.width) for photo in photos],
        )
        return [self._select(boxes, photo) for boxes, photo in zip(found, photos, strict=True)]

    def _input_size(self, photo: Image.Image) -> tuple[int, int]:
        stretch = (
            1 if self.config.square else min(max(math.sqrt(photo.width / photo.height), 1 / 4), 4)
        )
        return math.ceil(self.config.size * stretch), math.ceil(self.config.size / stretch)

    def _select(self, found: dict[str, Tensor], photo: Image.Image) -> Detections:
        xyxy = clip_boxes_to_image(found["boxes"].cpu(), (photo.height, photo.width))
        visible = (sides(xyxy) > 0).all(-1)
        xyxy, label, score = (
            xyxy[visible],
            found["labels"].cpu()[visible],
            found["scores"].cpu()[visible],
        )
        best = nms(xyxy, score, self.config.max_overlap)[: self.config.max_boxes]
        return Detections(xyxy[best], label[best], score[best])
