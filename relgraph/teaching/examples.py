"""The photos that are taught from, as the frozen networks see them. Each is looked at once."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from relgraph.devices import PhotoPrecision
from relgraph.digests import content_hash, short_digest
from relgraph.errors import InputError
from relgraph.io.photos import open_photo
from relgraph.language.names import default_names
from relgraph.regions.backbone import View
from relgraph.regions.box_corrector import CORRECTOR_WEIGHTS
from relgraph.regions.config import OWL_VIT, RegionConfig
from relgraph.regions.detectors import Detections
from relgraph.regions.extractor import model_versions, shared_extractor
from relgraph.regions.naming import Candidates, Namer
from relgraph.regions.owl import PromptedDetector, Proposals
from relgraph.regions.taught import box_features
from relgraph.regions.words import name_vectors
from relgraph.runs.tensors import load_tensors, save_tensors
from relgraph.teaching.labels import LabelledPhoto


@dataclass(eq=False)
class Example:
    """A labelled photo. Boxes are in the pixels of ``size``."""

    size: tuple[int, int]
    proposals: Proposals
    """Without their logits."""
    x: Tensor
    """Their :func:`box_features`."""
    view: View
    named: Detections
    """The everyday things that the namer finds."""
    xyxy: Tensor
    label: Tensor
    belief: Tensor
    """What the namer takes each true box for: ``[boxes, default names]``."""
    triplets: Tensor
    """Rows of subject, predicate and object."""
    guessed_pairs: Tensor
    """Rows of two boxes that a model has related, and no person has judged."""
    complete: bool
    """Whether all that is not marked is absent."""


class Viewer:
    """Runs the detector and SigLIP, and keeps what they see of each photo in ``folder``."""

    def __init__(self, folder: Path, precision: PhotoPrecision) -> None:
        self.folder, self.new = folder, 0
        self.extractor = shared_extractor(RegionConfig("open").recipe(), precision)
        _ = self.extractor.siglip, self.extractor.detector  # they have versions once downloaded
        versions = model_versions(self.extractor.recipe), content_hash(CORRECTOR_WEIGHTS)
        self._models, self._used = [*versions, precision], set[Path]()
        self._namer = cast(Namer, self.extractor.namer)
        self._queries = F.normalize(name_vectors(OWL_VIT, default_names().names))

    def example(self, photo: LabelledPhoto) -> Example:
        seen = self._seen(photo.path, photo.identity.digest)
        size = int(seen["size"][0]), int(seen["size"][1])
        none = torch.empty(len(seen["xyxy"]), 0)
        parts = (seen[key].float() for key in ("embedding", "shift", "scale"))
        proposals = Proposals(seen["xyxy"], none, *parts)
        siglip = self.extractor.siglip
        tokens = seen["tokens"].to(siglip.patches.device)

        def view(xyxy: Tensor) -> Tensor:  # made anew, since it takes more room than the tokens
            return siglip.view(tokens.float(), size)(xyxy)

        xyxy = photo.shares * torch.tensor(size).tile(2)
        listed = proposals._replace(logits=proposals.logits_for(self._queries))
        x, belief = box_features(proposals, view, size), self._belief(listed, view, size, xyxy)
        marks = photo.triplets, photo.guessed_pairs, photo.complete
        named = self._namer.choose(
            self._namer.candidates(listed, view, size), self.extractor.recipe
        )
        return Example(size, proposals, x.half(), view, named, xyxy, photo.label, belief, *marks)

    def _seen(self, path: Path, digest: str) -> dict[str, Tensor]:
        file = self.folder / f"{short_digest([digest, self._models])}.safetensors"
        self._used.add(file)
        with suppress(InputError, OSError):  # it is absent or damaged
            return load_tensors(file)
        photo = open_photo(path)
        [boxes] = cast(PromptedDetector, self.extractor.detector).propose([photo])
        seen = {"xyxy": boxes.xyxy, "shift": boxes.shift, "scale": boxes.scale}
        seen |= {"embedding": boxes.embedding.half(), "size": torch.tensor(photo.size)}
        seen["tokens"] = self.extractor.siglip.tokens([photo])[0].half().cpu()
        save_tensors(file, seen)
        self.new += 1
        return seen

    def _belief(self, boxes: Proposals, view: View, size: tuple[int, int], xyxy: Tensor) -> Tensor:
        """Have the namer name the true boxes."""
        if not len(xyxy):
            return torch.empty(0, len(self._queries))
        return self._namer(Candidates.of(boxes.moved_to(xyxy), view, size)).logits.softmax(-1)

    def forget_others(self) -> None:
        """Delete what is kept of any photo that this round has not asked for."""
        for file in set(self.folder.glob("*.safetensors")) - self._used:
            file.unlink()
