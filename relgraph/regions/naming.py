"""The namer: the small model that chooses among the detector's boxes, and names them.

OWL-ViT's boxes are good and its names are not, and it is as sure of a wheel as of the bus. So the
namer joins its logits with SigLIP's view of each box. ``tools/train_objects.py`` trains it.
"""

from functools import cache
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from relgraph.digests import content_hash
from relgraph.geometry import intersection, iou, nms, position_code, sides
from relgraph.language.names import Match, default_names, match
from relgraph.recipe import Recipe
from relgraph.regions.backbone import View
from relgraph.regions.config import OWL_VIT, SIGLIP
from relgraph.regions.detectors import Detections, same_object, suppress_duplicates
from relgraph.regions.owl import Proposals
from relgraph.regions.words import STARTER, name_vectors
from relgraph.runs.tensors import load_tensors

NAMER_WEIGHTS = STARTER / "namer.safetensors"
KINDS = ("people", "animals", "clothing", "parts", "scenery", "things")
CANDIDATES, CANDIDATE_IOU = 64, 0.7
FREQUENCY_POWER = 0.3  # in choosing the candidates
MIN_PERSON_NAME_SHARE = 0.7  # among man, woman, boy, girl and the like; below it, "person"
DESCRIBERS = 3  # a box's score is the chance that one of so many people would mention it
HEADS = 4


@cache
def namer_digest() -> str:
    """Identify the shipped namer, for the recipes of the regions that it names."""
    return content_hash(NAMER_WEIGHTS)[:12]


class Candidates(NamedTuple):
    """What the namer knows of a photo's ``k`` likeliest boxes."""

    xyxy: Tensor
    pos: Tensor
    logits: Tensor
    """The detector's, ``[k, names]``."""
    embedding: Tensor
    """The detector's, ``[k, 512]``."""
    x: Tensor
    """SigLIP's features, ``[k, 768]``."""
    whole: Tensor
    """SigLIP's features of the photo, in every row."""

    @classmethod
    def of(cls, proposals: Proposals, view: View, size: tuple[int, int]) -> Self:
        xyxy, logits, embedding, *_ = proposals
        wh = torch.tensor(size, dtype=torch.float32)
        x = view(torch.cat([F.pad(wh, (2, 0))[None], xyxy]))
        return cls(xyxy, position_code(xyxy, wh), logits, embedding, x[1:], x[:1].expand_as(x[1:]))


class Naming(NamedTuple):
    logits: Tensor
    """Of each candidate's name, ``[..., k, names]``."""
    mentioned: Tensor
    """The log odds that a caption mentions each candidate, ``[..., k]``."""
    said: Tensor
    """The log odds that a caption has each name, ``[..., 1, names]``."""


class Namer(nn.Module):
    """Names each candidate, and tells whether a caption would mention it.

    It first judges which names a caption of the whole photo would have, which captions teach
    without any boxes. That is one cue for each box's name. The boxes then attend to each other, so
    that a part or a second view of an object gives way to the whole.

    Names enter only through their text vectors, kinds and frequencies in captions, so one that no
    training photo had can still win.
    """

    def __init__(self, width: int = 320, rank: int = 128, dropout: float = 0.2) -> None:
        super().__init__()
        listed = default_names()
        self.kind = nn.Buffer(torch.tensor(list(map(KINDS.index, listed.kinds))), persistent=False)
        self.owl_words, self.siglip_words = (
            nn.Buffer(F.normalize(vectors - vectors.mean(0)), persistent=False)
            for vectors in (name_vectors(model, listed.names) for model in (OWL_VIT, SIGLIP))
        )
        words = self.owl_words.size(1) + self.siglip_words.size(1)
        self.log_frequency = nn.Buffer(torch.zeros(len(listed.names)))
        self.mean = nn.Buffer(torch.zeros(words))
        # The weight of each cue for each kind of name: four for a box, then five for the photo.
        trust = torch.tensor([1.0, 0.5, 0.5, 0.1, 0.3, 0.3, 0.3, 0.7, -1.0])
        self.trust = nn.Parameter(trust[:, None].repeat(1, len(KINDS)))
        self.looks, self.photo_looks = (
            nn.Sequential(nn.Linear(inputs, width), nn.GELU()) for inputs in (words + 6, words)
        )
        self.query, self.photo_query = (nn.Linear(width, rank + len(KINDS)) for _ in range(2))
        self.key = nn.Linear(words, rank, bias=False)
        self.looks_mentioned = nn.Linear(width, 16)
        self.facts = nn.Sequential(nn.Linear(16 + 6 + len(KINDS) + 10, 64), nn.GELU())
        self.closeness = nn.Linear(6, HEADS)
        self.context = nn.MultiheadAttention(64, HEADS, batch_first=True)
        self.mention = nn.Sequential(nn.Linear(128, 64), nn.GELU(), nn.Linear(64, 1))
        self.dropout = nn.Dropout(dropout)
        self.frozen_keys: Tensor | None = None
        self._matches: dict[tuple[int, int], Match] = {}

    @classmethod
    def load(cls) -> Self:
        namer = cls()
        namer.load_state_dict(load_tensors(NAMER_WEIGHTS))
        namer.frozen_keys = namer.eval().requires_grad_(False)._name_keys()
        return namer

    def _name_keys(self) -> Tensor:
        keys = self.key(torch.cat([self.owl_words, self.siglip_words], -1))
        return torch.cat([keys, F.one_hot(self.kind).to(keys)], -1)

    def likeliest(self, proposals: Proposals) -> Proposals:
        """Return the proposals that are worth a closer look, the best first."""
        score = (proposals.logits + FREQUENCY_POWER * self.log_frequency).amax(-1)
        score = score.masked_fill((sides(proposals.xyxy) <= 0).any(-1), -torch.inf)
        return proposals.rows(nms(proposals.xyxy, score, CANDIDATE_IOU, CANDIDATES))

    def candidates(self, proposals: Proposals, view: View, size: tuple[int, int]) -> Candidates:
        return Candidates.of(self.likeliest(proposals), view, size)

    def forward(self, boxes: Candidates) -> Naming:
        """Judge the candidates ``[..., k]`` of one photo, or of a batch."""
        owl_mean, siglip_mean = self.mean.split([boxes.embedding.size(-1), boxes.x.size(-1)])
        owl = F.normalize(boxes.embedding - owl_mean, dim=-1)
        box, whole = (
            F.normalize(F.normalize(x, dim=-1) - siglip_mean, dim=-1)
            for x in (boxes.x, boxes.whole[..., :1, :])
        )
        keys = self._name_keys() if self.frozen_keys is None else self.frozen_keys
        box_cue, whole_cue = (20 * x @ self.siglip_words.T for x in (box, whole))
        best_box, trust = boxes.logits.amax(-2, keepdim=True), self.trust[:, self.kind]

        salient = F.normalize(boxes.logits.amax(-1).softmax(-1)[..., None, :] @ owl, dim=-1)
        photo = 16 * torch.cat([salient, whole], -1)
        said = self.photo_query(self.photo_looks(self.dropout(photo))) @ keys.T
        cues = [best_box, box_cue.amax(-2, keepdim=True), whole_cue, self.log_frequency]
        said = sum(map(torch.mul, trust[4:8], cues), said.float() + 6 * trust[8])

        mask = self.dropout(torch.full_like(photo, 16))  # one for all boxes, which is quick
        x = torch.cat([owl, box], -1) * mask
        looks = self.looks(torch.cat([x, 2 * boxes.pos - 1], -1))
        cues = [boxes.logits, box_cue, F.logsigmoid(said.detach()), self.log_frequency]
        logits = self.query(looks) @ keys.T + (trust[2] * cues[2] + trust[3] * cues[3])
        logits = logits + trust[0] * boxes.logits + trust[1] * box_cue
        return Naming(logits, self._mentioned(boxes, looks, logits.detach(), cues), said)

    def _mentioned(
        self, boxes: Candidates, looks: Tensor, logits: Tensor, cues: list[Tensor]
    ) -> Tensor:
        belief = logits.softmax(-1)
        sure, name = belief.max(-1, keepdim=True)
        for_name = [cue.expand_as(logits).gather(-1, name) for cue in cues]
        # How far the detector, and SigLIP, prefer another box for this name.
        behind = [
            mine - cue.amax(-2, keepdim=True).expand_as(logits).gather(-1, name)
            for mine, cue in zip(for_name, cues[:2], strict=False)
        ]
        said = (belief * cues[2].exp()).sum(-1, keepdim=True).clamp(min=1e-6).log()
        area = boxes.pos[..., 4:].prod(-1, keepdim=True).clamp(min=1e-4).log()
        best = boxes.logits.amax(-1, keepdim=True)
        facts = torch.cat([*for_name, *behind, said, best, area, 3 * sure], -1) / 3
        kinds = belief @ F.one_hot(self.kind).float()
        x = self.facts(
            torch.cat([self.looks_mentioned(looks), 2 * boxes.pos - 1, kinds, facts], -1)
        )

        a, b = boxes.xyxy[..., None, :], boxes.xyxy[..., None, :, :]
        inside = intersection(a, b) / sides(a).prod(-1).clamp(min=1e-9)
        alike = belief.sqrt() @ belief.sqrt().mT
        itself = torch.eye(x.size(-2)).expand_as(inside)
        pairs = torch.stack([iou(a, b), inside, inside.mT, alike, alike * inside, itself], -1)
        bias = 4 * self.closeness(pairs).movedim(-1, -3).flatten(0, -3)
        others, _ = self.context(x, x, x, attn_mask=bias, need_weights=False)
        return self.mention(torch.cat([x, others], -1))[..., 0].float()

    def choose(self, boxes: Candidates, recipe: Recipe) -> Detections:
        """Name the candidates, and keep the best.

        A box's score is the chance that it is mentioned, lowered by doubt about its name.
        """
        logits, mentioned, _ = self(boxes)
        belief, people = logits.softmax(-1), self.kind == KINDS.index("people")
        numbers = default_names().numbers
        person, child = numbers["person"], numbers["child"]
        any_person = belief[:, people].sum(-1)
        specific = (belief * people).index_fill(-1, torch.tensor([person, child]), 0)
        best_share, person_label = specific.max(-1)
        sure, label = belief.masked_fill(people, 0).max(-1)
        clear = best_share > MIN_PERSON_NAME_SHARE * specific.sum(-1)
        clear &= best_share > belief[:, person] / 2
        person_label = person_label.where(clear, person)
        label, sure = person_label.where(any_person > sure, label), any_person.maximum(sure)
        chance = 1 - (-mentioned).sigmoid() ** DESCRIBERS
        found = Detections(boxes.xyxy, label, chance * sure)
        return suppress_duplicates(found, recipe, self.duplicates(found))

    def match(self, said: int, name: int) -> Match:
        """Judge whether one default name means a thing that has another, by their numbers."""
        if (said, name) not in self._matches:
            cosine, names = (
                float(self.owl_words[said] @ self.owl_words[name]),
                default_names().names,
            )
            self._matches[said, name] = match(names[said], names[name], cosine)
        return self._matches[said, name]

    def duplicates(self, found: Detections) -> Tensor:
        """Return which boxes duplicate which. Scenery has one box, however broken up."""
        label, kind = found.label, self.kind[found.label]
        used, place = label.unique(return_inverse=True)
        numbers = used.tolist()
        table = [[self.match(said, name) >= Match.ALIKE for name in numbers] for said in numbers]
        alike = torch.tensor(table, dtype=torch.bool).view(len(used), len(used))[place][:, place]
        duplicates = alike & same_object(found, kind <= KINDS.index("animals"))
        return duplicates | ((label[:, None] == label) & (kind == KINDS.index("scenery")))
