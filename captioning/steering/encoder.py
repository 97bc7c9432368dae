"""Batches of outlines, the encoder that reads them, and the pointer that copies their words."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch_geometric.data import HeteroData

from captioning.config.model import ModelConfig
from captioning.data.batch import WHOLE_IMAGE, Packing, SceneBatch
from captioning.data.vocabulary import PAD, SLOTS, SPECIAL, UNK, Vocabulary
from captioning.models.visrelnet import VisRelEncoder
from captioning.nn.decoder import Decoder
from captioning.nn.encoder import FullTrace, Memory, Pointable
from captioning.nn.kernels import Linear
from captioning.steering.outline import ATTRIBUTE, NAME, PREDICATE, Outline
from relgraph.errors import InputError
from relgraph.graph import Names
from relgraph.runtime import Movable


@dataclass
class GraphWords(Movable):
    """The names, attributes and predicates of a steerable model's batch, word by word."""

    token: Tensor  # [words]
    leader: Tensor  # [words]; among its image's words, the first with the same token
    place: Tensor  # [words]; its role, and where in its phrase it stands
    owner: Tensor  # [words]; a row among the nodes' names, their attributes, and the relations
    ends: Tensor  # [2, words]; its relation's subject and object, or its node twice
    packing: Packing  # words to [images, most words]
    node_marks: Tensor  # [nodes, 4]: whether it has pixels, a closed outline, its score, wanted
    edge_marks: Tensor  # [relations, 2]: its score, and whether it is wanted
    any_seen: bool


@dataclass(kw_only=True)
class OutlineBatch(SceneBatch):
    """Scenes with their words. Here ``predicate`` only numbers the relations."""

    words: GraphWords


@torch.autocast("cpu", enabled=False)  # as for collate_scenes
def collate_outlines(
    outlines: Sequence[Outline],
    graphs: Sequence[HeteroData | None],
    vocabulary: Vocabulary,
    channels: int,
    cells: bool,
) -> OutlineBatch:
    """Batch outlines, with the features of their ``graphs``, which may be ``None`` or have none."""
    x, pos, counts, lengths, strengths = [], [], [], [], []
    marks, pairs, words = (list[tuple[float, ...]]() for _ in range(3))
    for outline, graph in zip(outlines, graphs, strict=True):
        first, objects = len(marks), outline.objects
        features, positions, seen = _regions(outline, graph, channels, cells)
        x.append(features)
        pos.append(positions)
        counts.append(len(seen))
        states = [(1.0, any(o.wanted for o in objects)), *((o.score, o.wanted) for o in objects)]
        states += [(1.0, False)] * (len(seen) - len(states))
        marks += [(real, outline.closed, *state) for real, state in zip(seen, states, strict=True)]

        # Each word's role, place in its phrase, node or relation, and two ends
        rows = [("", NAME, 0, first, first, first)]  # so that no image is without a word
        for node, obj in enumerate(objects, start=first + 1):
            for role, phrase in ((NAME, obj.name), *((ATTRIBUTE, a) for a in obj.attributes)):
                rows += [(w, role, n, node, node, node) for n, w in enumerate(reversed(phrase))]
        for relation in outline.relations:
            ends = first + 1 + relation.subject, first + 1 + relation.object
            rows += [(w, PREDICATE, n, len(pairs), *ends) for n, w in enumerate(relation.predicate)]
            pairs.append(ends)
            strengths.append((relation.score, relation.wanted))
        leaders: dict[int, int] = {}
        for number, (word, role, place, *rest) in enumerate(rows):
            token = vocabulary.numbers.get(word, UNK) if word else PAD
            leader = leaders.setdefault(token, number)
            words.append((token, leader, role, role * PLACES + min(place, PLACES - 1), *rest))
        lengths.append(len(rows))

    sizes = torch.tensor(counts)
    token, leader, role, place, owner, *ends_of = torch.tensor(words).t().contiguous()
    return OutlineBatch(
        torch.cat(x),
        torch.cat(pos),
        torch.repeat_interleave(sizes),
        sizes.cumsum(0) - sizes,
        torch.tensor([len(outline.objects) for outline in outlines]),
        torch.tensor(pairs, dtype=torch.long).view(-1, 2).t().contiguous(),
        torch.arange(len(pairs)),
        Packing.of_lengths(sizes),
        words=GraphWords(
            *(token, leader, place, role * len(marks) + owner, torch.stack(ends_of)),
            Packing.of_lengths(torch.tensor(lengths)),
            torch.tensor(marks, dtype=torch.float32),
            torch.tensor(strengths, dtype=torch.float32).view(-1, 2),
            any(mark[0] for mark in marks),
        ),
    )


def _regions(
    outline: Outline, graph: HeteroData | None, channels: int, cells: bool
) -> tuple[Tensor, Tensor, list[bool]]:
    """Gather features and positions of the image, the objects and any cells; mark the real."""
    if graph is None or outline.closed or not graph["image"].x.numel():
        count = 1 + len(outline.objects)
        return torch.zeros(count, channels).half(), torch.zeros(count, 6), [False] * count
    boxes, grid = graph["box"], graph["cell"]
    rows = [0, *(0 if obj.box is None else 1 + obj.box for obj in outline.objects)]
    if cells:
        rows += range(1 + len(boxes.pos), 1 + len(boxes.pos) + len(grid.pos))
    seen = [True, *(row > 0 for row in rows[1:])]
    x = torch.cat([graph["image"].x, boxes.x, grid.x])[rows].cpu()
    pos = torch.cat([WHOLE_IMAGE, boxes.pos.cpu(), grid.pos.cpu()])[rows]
    return x, pos * torch.tensor(seen)[:, None], seen


PLACES = 3  # in a name, an attribute or a predicate; further words share the last
NODE_MARKS, EDGE_MARKS = 4, 2
KEY_CHANNELS = 128
RULED_OUT, MAX_LOGIT = -50.0, 50.0  # finite, for label smoothing and for exp


class Pointer(nn.Module):
    r"""Adds to a word's odds those of pointing at each place where the graph has it.

    .. math::
        l'_w = \log\Big(e^{l_w} + \sum_{j: w_j = w} e^{q^\top k_j / \sqrt{d} + b}\Big)

    So a rare word is copied as readily as a common one. A slot can only be copied.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.query = Linear(width, KEY_CHANNELS + 1)

    def forward(self, logits: Tensor, hidden: Tensor, words: Pointable, packing: Packing) -> Tensor:
        """Make new logits from packed ``hidden`` states and ``logits``, which are overwritten."""
        query, bias = self.query(hidden).split([KEY_CHANNELS, 1], dim=-1)
        scores = packing.pack(packing.pad(query).flatten(1, -2) @ words.keys.mT).float()
        image = packing.owners(hidden.device)
        tokens, logits = words.tokens[image], logits.float()
        odds = (scores / KEY_CHANNELS**0.5 + bias).clamp(max=MAX_LOGIT).exp() * (tokens != PAD)
        odds = torch.zeros_like(odds).scatter_add(1, words.leaders[image], odds)
        logits[:, len(SPECIAL) : len(SPECIAL) + len(SLOTS)] = RULED_OUT
        before = logits.gather(1, tokens)
        gains = (torch.logaddexp(before, odds.clamp(min=1e-30).log()) - before) * (odds > 0)
        return logits.scatter_add(1, tokens, gains)


class SteerableEncoder(VisRelEncoder):
    """Names and attributes are added to a node's features, and a predicate is its edge's label.

    The words come embedded by the decoder's own table. Each also gets a key, by which the decoder
    can copy it.
    """

    label_vectors = True

    def __init__(self, config: ModelConfig, channels: int, vocabulary: Vocabulary | None) -> None:
        bert_layers = config.bert_layers if config.encoder == "visrelnet" else 0
        super().__init__(
            *(channels, 0, config.width, config.heads, config.feedforward, config.gcn_layers),
            *(bert_layers, config.dropout, config.feature_dropout),
        )
        self.config, self.vocabulary, self.channels = config, vocabulary, channels

    def connect(self, decoder: Decoder) -> None:
        """Make the layers that read the ``decoder``'s words, and give it a pointer to copy them."""
        if decoder.pieces:
            raise InputError(
                f"steering copies whole words, and the decoder {self.config.decoder} writes pieces "
                "of them; set --model.steering false"
            )
        width, channels = self.config.width, self.channels
        word_width = decoder.embedding.embedding_dim
        self.embed = decoder.embedding.forward  # as a module, it would be saved twice
        self.word = nn.Sequential(nn.LayerNorm(word_width), Linear(word_width, width))
        self.place = nn.Embedding(3 * PLACES, width)
        self.node_words = Linear(2 * width, channels)
        self.node_marks = nn.Linear(NODE_MARKS, channels, bias=False)
        self.edge_marks = nn.Linear(EDGE_MARKS, width, bias=False)
        self.word_key = Linear(width, KEY_CHANNELS)
        self.end_keys = Linear(width, 2 * KEY_CHANNELS)
        nn.init.normal_(self.place.weight, std=0.3)
        assert self.explicit
        for table in self.explicit.modules():  # at their usual size, chance would decide the gates
            if isinstance(table, nn.Embedding):
                nn.init.normal_(table.weight, std=0.02)
        decoder.pointer = Pointer(decoder.width)

    def collate(self, graphs: Sequence[HeteroData], cells: bool, names: Names | None) -> SceneBatch:
        return self.collate_outlines(list(map(Outline.of_graph, graphs)), graphs)

    def collate_outlines(
        self, outlines: Sequence[Outline], graphs: Sequence[HeteroData]
    ) -> OutlineBatch:
        """Batch the ``graphs`` as these ``outlines`` put them into words."""
        if self.vocabulary is None:
            raise InputError("a steerable model needs its vocabulary to read a graph's words")
        return collate_outlines(outlines, graphs, self.vocabulary, self.channels, self.config.cells)

    def forward(self, scenes: SceneBatch, trace: FullTrace | None = None) -> Memory:
        if not isinstance(scenes, OutlineBatch):
            raise InputError("a steerable encoder needs a graph's words; use the model's `collate`")
        words, nodes, packing = scenes.words, len(scenes.x), scenes.packing
        rows = self.word(self.embed(words.token)).float() + self.place(words.place)
        sums = rows.new_zeros(2 * nodes + len(scenes.predicate), rows.size(1))
        names, attributes, predicates = sums.index_add_(0, words.owner, rows).tensor_split(
            [nodes, 2 * nodes]
        )
        seen = words.node_marks[:, :1]
        x = self.dropout(self.standardize(scenes.x) * seen) + self.node_marks(words.node_marks)
        x = x + self.node_words(torch.cat([names, attributes], dim=-1))
        labels = predicates + self.edge_marks(words.edge_marks)
        branches = self.encode_branches(replace(scenes, x=x), trace, labels)

        subjects, objects = self.end_keys(branches[0]).chunk(2, -1)
        keys = self.word_key(rows) + subjects[words.ends[0]] + objects[words.ends[1]]
        token, leader = (words.packing.pad(t[:, None])[..., 0] for t in (words.token, words.leader))
        pointable = Pointable(token, leader, words.packing.pad(F.layer_norm(keys, keys.shape[1:])))
        matches = None
        if self.matcher and words.any_seen:
            matches = self.matcher((scenes.x - self.standardize.mean) * seen, scenes.first, packing)
        padded = dict(zip(self.branches, map(packing.pad, branches), strict=True))
        return Memory(padded, packing.mask, matches, pointable)
