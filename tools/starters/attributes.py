"""Training the attribute model, and counting what captions say of each name."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from relgraph.files import read_text
from relgraph.io.photos import open_photo
from relgraph.language.names import ATTRIBUTE_GROUPS as GROUPS
from relgraph.language.names import ATTRIBUTES, default_names
from relgraph.regions.attributes import MIN_MENTION_CHANCE, AttributeModel, histograms
from relgraph.regions.config import SIGLIP
from relgraph.regions.words import name_vectors
from relgraph.runtime import progress
from starters.candidates import Rows
from starters.captions import read_caption
from starters.namer import NamerLoss
from starters.optimise import optimise

LISTED = default_names()
# With the captions, on validation photos. A cow that one calls standing, another calls grazing.
AGREEMENT = dict.fromkeys(GROUPS, 0.9) | {"action": 0.85}


def count(texts: Sequence[Path]) -> tuple[Tensor, Tensor]:
    """Return each name's log frequency, and the share of its uses that has each attribute."""
    uses, said = [0] * len(LISTED.names), [[0] * len(ATTRIBUTES) for _ in LISTED.names]
    for line in (line for path in texts for line in read_text(path).splitlines()):
        for name, words, *_ in read_caption(line).mentions:
            uses[name] += 1
            for word in words:
                said[name][word] += 1
    total, counts = torch.tensor(uses) + 20.0, torch.tensor(said)
    shares = (counts / total[:, None]).masked_fill(counts < 2, 0)
    group = AttributeModel().group
    often = torch.zeros(len(uses), len(GROUPS)).index_add_(1, group, shares) > 0.015
    shares *= often[:, group]
    of_people = torch.isin(group, torch.tensor([list(GROUPS).index(g) for g in ("age", "action")]))
    for name, kind in enumerate(LISTED.kinds):
        if kind == "people":  # "black" or "white" before these would be a guess at race
            shares[name] *= of_people
    return total.log() - total.log().mean(), shares


def described(data: NamerLoss) -> Rows:
    """Return each mentioned box's looks, its name, and the share of mentions with each word."""
    parts = []
    for photo, rows, ties in zip(
        progress(data.photos, "colours", "photo"), data.rows, data.ties, strict=True
    ):
        words = defaultdict[tuple[int, int], list[list[int]]](list)
        for mention, overlap, certain in ties:
            if certain and overlap.max() >= 0.5:
                words[int(overlap.argmax()), mention.name].append(mention.attributes)
        if not words:
            continue
        said = torch.zeros(len(words), len(ATTRIBUTES))
        for row, lists in zip(said.numpy(), words.values(), strict=True):
            for listed in lists:
                row[listed] += 1 / len(lists)
        boxes, names = torch.tensor(list(words)).unbind(-1)
        colours = histograms(open_photo(photo.path), rows["xyxy"][boxes] * rows["size"].tile(2))
        parts.append((rows["x"][boxes], colours, names, said))
    columns = map(torch.cat, zip(*parts, strict=True))
    return dict(zip(("x", "histogram", "name", "said"), columns, strict=True))


def train_attributes(model: AttributeModel, train: Rows, val: Rows) -> None:
    model.mean.copy_(F.normalize(train["x"][::8].float()).mean(0))
    vectors = name_vectors(SIGLIP, [f"{word} object" for word in ATTRIBUTES])
    member = F.one_hot(model.group).float()  # [attributes, groups]
    model.words.copy_(F.normalize(vectors - member @ (F.normalize(member.T, p=1) @ vectors)))

    def run(rows: Rows) -> tuple[Tensor, ...]:
        said = rows["said"] * (model.said[rows["name"]] > 0)
        return said, *model(rows["x"].float(), rows["histogram"], rows["name"])

    def loss(rows: Tensor) -> Tensor:
        said, _, named, remarked = run({key: value[rows] for key, value in train.items()})
        which = -(named * said / (said @ member @ member.T).clamp(min=1e-3)).sum(-1).mean()
        return which + F.binary_cross_entropy_with_logits(remarked, (said @ member).clamp(max=1))

    optimise(model, loss, len(train["x"]), 256, 10, weight_decay=0.05)
    said, seen, named, remarked = run(val)
    for number, group in enumerate(GROUPS):
        in_group = model.group == number
        sure, word = named.detach().exp().masked_fill(~in_group, 0).max(-1, keepdim=True)
        asked = said[:, in_group].any(-1)
        usable = asked & (seen.gather(1, word)[:, 0].exp() > 0.5)
        usable &= remarked[:, number].sigmoid() >= MIN_MENTION_CHANCE.get(group, 0.0)
        for threshold in (0.6, 0.7, 0.8, 0.9, 0.95):
            agrees = said.gather(1, word)[usable & (sure[:, 0] > threshold)] > 0
            if agrees.float().mean() >= AGREEMENT[group]:
                break
        model.sure[number] = threshold
        print(f"{group}: above {threshold}, {agrees.sum()} of {len(agrees)} agree;", end=" ")
        print(f"captions give one for {asked.sum()} boxes")
