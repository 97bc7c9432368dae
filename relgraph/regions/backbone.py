"""Photo and boxes to features, with one pass of a vision transformer."""

from collections.abc import Sequence

import torch
from PIL import Image
from torch import Tensor
from transformers import AutoModel

from relgraph.errors import InputError
from relgraph.geometry import grid_cells, intersection
from relgraph.regions.pretrained import load_pretrained


class Backbone:
    """A frozen vision transformer whose patches are pooled once per box.

    With SigLIP, its own attention head does the pooling, with the log of each patch's covered share
    added to the attention logits; for the whole photo that is SigLIP's image embedding. Other
    backbones get the mean of the patches, weighted by that share. Pooling is in fp32.
    """

    def __init__(self, name: str, device: torch.device, dtype: torch.dtype = torch.float32) -> None:
        model, self.processor = load_pretrained(AutoModel, name)
        self.model = getattr(model, "vision_model", model).to(device)
        if not hasattr(self.model.config, "patch_size"):
            raise InputError(f"{name}: the backbone must be a vision transformer, such as SigLIP")
        self.head = getattr(self.model, "head", None)
        self.model.head, self.model.use_head = None, False
        self.model.to(dtype)
        self.size = (self.processor.crop_size or self.processor.size)["height"]
        self.patches = grid_cells(self.size // self.model.config.patch_size, 1, 1).to(device)

    @torch.no_grad()
    def __call__(self, photos: Sequence[Image.Image], boxes: Sequence[Tensor]) -> list[Tensor]:
        """Return, for each photo, one row of features for each of its pixel ``boxes``."""
        squares = [
            photo.resize((self.size, self.size), Image.Resampling.BICUBIC) for photo in photos
        ]
        inputs = self.processor(
            images=squares, do_resize=False, do_center_crop=False, return_tensors="pt"
        )
        pixels = inputs["pixel_values"].to(self.patches.device, self.model.dtype)
        tokens = self.model(pixels).last_hidden_state.float()
        tokens = tokens[:, -len(self.patches) :]  # class and register tokens come first
        return [
            self._pool(patches, xyxy / torch.tensor(photo.size).tile(2)).cpu()
            for patches, xyxy, photo in zip(tokens, boxes, photos, strict=True)
        ]

    def _pool(self, tokens: Tensor, unit_boxes: Tensor) -> Tensor:
        covered = intersection(unit_boxes.to(tokens.device)[:, None], self.patches)
        share = (covered * len(self.patches)).clamp(min=1e-12)  # [boxes, patches]
        if self.head is None:
            return share @ tokens / share.sum(-1, keepdim=True)
        probes = self.head.probe.expand(1, len(share), -1)
        pooled, _ = self.head.attention(probes, tokens[None], tokens[None], attn_mask=share.log())
        return (pooled + self.head.mlp(self.head.layernorm(pooled)))[0]
