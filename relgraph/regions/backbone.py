"""Photo and boxes to features, with one pass of a vision transformer."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from transformers import AutoModel

from relgraph.errors import InputError
from relgraph.geometry import grid_cells, intersection
from relgraph.regions.pretrained import load_pretrained, model_config

View = Callable[[Tensor], Tensor]
"""One photo as the backbone saw it: gives a row of features for each of any pixel boxes."""


class Backbone:
    """A frozen vision transformer whose patches are pooled once per box.

    With SigLIP, its own attention head does the pooling, with the log of each patch's covered share
    added to the attention logits; for the whole photo that is SigLIP's image embedding. Other
    backbones get the mean of the patches, weighted by that share. Pooling is in fp32.
    """

    def __init__(
        self,
        name: str,
        device: torch.device,
        dtype: torch.dtype = torch.float32,
        revision: str | None = None,
    ) -> None:
        _require_plain_transformer(name, model_config(name, revision))
        model, self.processor = load_pretrained(AutoModel, name, revision)
        self.model = getattr(model, "vision_model", model).to(device)
        self.head = getattr(self.model, "head", None)
        self.model.head, self.model.use_head = None, False
        self.model.to(dtype)
        self.size = (self.processor.crop_size or self.processor.size)["height"]
        self.patches = grid_cells(self.size // self.model.config.patch_size, 1, 1).to(device)
        self._last: tuple[list[Image.Image], Tensor] = [], torch.empty(0)

    def __call__(self, photos: Sequence[Image.Image], boxes: Sequence[Tensor]) -> list[Tensor]:
        """Return, for each photo, one row of features for each of its pixel ``boxes``."""
        return [view(xyxy) for view, xyxy in zip(self.views(photos), boxes, strict=True)]

    def views(self, photos: Sequence[Image.Image]) -> list[View]:
        """Do the costly part, which is the same whatever the boxes."""
        tokens = self._tokens(photos)
        return [partial(self._pool, t, p.size) for t, p in zip(tokens, photos, strict=True)]

    @torch.no_grad()
    def _tokens(self, photos: Sequence[Image.Image]) -> Tensor:
        squares = [
            photo.resize((self.size, self.size), Image.Resampling.BICUBIC) for photo in photos
        ]
        if (
            squares == (last := self._last)[0]
        ):  # as when a photo's graph is made, and then captioned
            return last[1]
        inputs = self.processor(
            images=squares, do_resize=False, do_center_crop=False, return_tensors="pt"
        )
        pixels = inputs["pixel_values"].to(self.patches.device, self.model.dtype)
        tokens = self.model(pixels).last_hidden_state.float()
        tokens = tokens[:, -len(self.patches) :]  # class and register tokens come first
        self._last = squares, tokens
        return tokens

    @torch.no_grad()
    def _pool(self, tokens: Tensor, size: tuple[int, int], xyxy: Tensor) -> Tensor:
        unit_boxes = xyxy / torch.tensor(size).tile(2)
        covered = intersection(unit_boxes.to(tokens.device)[:, None], self.patches)
        share = (covered * len(self.patches)).clamp(min=1e-12)  # [boxes, patches]
        if self.head is None:
            return (share @ tokens / share.sum(-1, keepdim=True)).cpu()
        probes = self.head.probe.expand(1, len(share), -1)
        pooled, _ = self.head.attention(probes, tokens[None], tokens[None], attn_mask=share.log())
        return (pooled + self.head.mlp(self.head.layernorm(pooled)))[0].cpu()


def _require_plain_transformer(name: str, config: Any) -> None:
    """Pooling needs one token for each patch of a fixed grid, in order."""
    vision = getattr(config, "vision_config", config)
    if hasattr(vision, "depths") or hasattr(vision, "hidden_sizes"):
        fault = "it shrinks its grid in stages"
    elif config.model_type == "vit_mae":
        fault = "it hides and shuffles its patches"
    elif not (hasattr(vision, "patch_size") and hasattr(vision, "image_size")):
        fault = "it has no fixed grid of patches"
    else:
        return
    raise InputError(
        f"{name}: a {config.model_type} model is not supported as a backbone, since {fault}; "
        "use a plain vision transformer, such as SigLIP, CLIP, DINOv2 or ViT"
    )
