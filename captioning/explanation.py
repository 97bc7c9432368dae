"""What a model attended to while it wrote a caption.

A search reorders and drops its beams, so nothing is recorded there. The captions that it chose are
fed through the same steps again, in the same batch, which also gives DUPLEX the same draft.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import HeteroData

from captioning.config import SearchConfig
from captioning.data.batch import SceneBatch, collate_captions, shifted
from captioning.data.tokenizer import detokenize
from captioning.data.vocabulary import UNK
from captioning.decoding import stepper_for
from captioning.decoding.constraints import as_known
from captioning.nn.encoder import FullTrace
from captioning.nn.model import CaptionModel
from captioning.steering.outline import Outline
from captioning.steering.writer import Sentence, Writer
from relgraph.devices import autocast
from relgraph.errors import InputError
from relgraph.graph import EDGE, Direction
from relgraph.graph_rows import decimals, edges_by_score, graph_to_dict

Explanation = dict[str, Any]  # docs/explanations.md has its layout


@dataclass
class Replayed:
    """What was measured along one sentence."""

    measures: dict[str, list[Any]]  # each has an entry for every step
    gates: list[Tensor]  # for each direction, if the model has a Gated GCN
    draft: list[int]  # DUPLEX's
    branches: Sequence[str]
    cells: bool

    def explanation(
        self, graph: HeteroData, outline: Outline | None, words: list[str], draft: list[str]
    ) -> Explanation:
        """Lay the measures out as plain data.

        A closed ``outline`` held only some boxes, and merged others, so it has no gates.
        """
        result = graph_to_dict(graph)
        result["cells"] = decimals(graph["cell"].xyxy) if self.cells else []
        result["caption"] = detokenize(words)
        closed = outline if outline and outline.closed else None
        if self.gates and not closed:
            _add_gates(result, graph, self.gates)
        if self.draft:
            result["draft"] = [detokenize([word]) for word in draft]
        result["words"] = []
        for step, word in enumerate(words):
            entry = {name: values[step] for name, values in self.measures.items()}
            weights = (_by_region(row, result, closed) for row in entry["attention"])
            entry["attention"] = dict(zip(self.branches, weights, strict=True))
            if self.draft:
                del entry["draft_attention"][len(draft) :]
            result["words"].append({"word": detokenize([word]), **entry})
        return result


def explain_captions(writer: Writer, plans: Sequence[Sequence[Sentence]]) -> list[Explanation]:
    """Explain the best caption of each graph that ``writer`` has just written about."""
    network, sentences = writer.networks[0], [sentence for plan in plans for sentence in plan]
    tokens = collate_captions([[sentence.found[0].tokens] for sentence in sentences]).padded
    tokens = tokens[:, 0].to(writer.device)
    with autocast(writer.device, writer.precision):
        replays = replay(network, writer.search, writer.scenes(network, sentences), tokens)

    def explain(sentence: Sentence, replayed: Replayed) -> Explanation:
        outline = sentence.outline if writer.steerable else None
        words, draft = sentence.words, writer.spelt(replayed.draft, sentence)
        return replayed.explanation(sentence.graph, outline, words, draft)

    parts = map(explain, sentences, replays)
    return [
        _joined([next(parts) for _ in plan], writer.candidates(plan)[0].caption) for plan in plans
    ]


@torch.no_grad()
def replay(
    network: CaptionModel, search: SearchConfig, scenes: SceneBatch, tokens: Tensor
) -> list[Replayed]:
    """Measure each scene's sentence, which is its row of the padded ``tokens``."""
    tokens = tokens[:, : int((tokens >= UNK).sum(-1).max())]
    trace = FullTrace()
    stepper = stepper_for(network, scenes, search, trace)
    read = as_known(tokens, network.decoder.embedding.num_embeddings)
    log_probs = [stepper.step(last) for last in shifted(read).split(1, dim=1)]
    if not trace.attention:
        raise InputError(f"the decoder {network.config.decoder} reports no attention to explain")
    steps = _measures(trace, log_probs, read)
    gates = [] if trace.edge_gates is None else _split_gates(trace.edge_gates, scenes)
    return [
        Replayed(
            {name: decimals(values[image]) for name, values in steps.items()},
            gates[image] if gates else [],
            [] if trace.draft is None else trace.draft[image].tolist(),
            network.encoder.branches,
            network.config.cells,
        )
        for image in range(len(scenes))
    ]


def _joined(sentences: Sequence[Explanation], caption: str) -> Explanation:
    """Join the explanations of a ``caption``'s sentences, with DUPLEX's drafts in a row."""
    result = sentences[0] | {
        "caption": caption,
        "words": [w for s in sentences for w in s["words"]],
    }
    if "draft" in result:
        result["draft"], before = [word for part in sentences for word in part["draft"]], 0
        for part in sentences:
            after = len(result["draft"]) - before - len(part["draft"])
            for word in part["words"]:
                word["draft_attention"] = [0.0] * before + word["draft_attention"] + [0.0] * after
            before += len(part["draft"])
    return result


def _measures(trace: FullTrace, log_probs: Sequence[Tensor], tokens: Tensor) -> dict[str, Tensor]:
    """Stack each as ``[images, steps, ...]``, a mean over layers and over a gate's channels."""

    def by_step(entries: Sequence[Tensor]) -> Tensor:
        return torch.stack(list(entries), 1).float().unflatten(1, (tokens.size(1), -1)).mean(2)

    def chosen(log_probs: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(log_probs), 1).gather(-1, tokens[..., None])[..., 0].exp()

    measures = {"probability": chosen(log_probs), "attention": by_step(trace.attention)}
    if trace.gate_logits:
        gates = [logits.float().sigmoid() for logits in trace.gate_logits]
        measures["explicit_share"] = by_step(gates).mean(-1)
    if trace.paths:
        first, second, alphas = zip(*trace.paths, strict=True)
        measures |= {
            "draft_attention": by_step(trace.draft_attention)[..., 1:],
            "draft_gate": by_step(trace.draft_gates).mean(-1),
            "primary_share": by_step([alpha.flatten().expand(len(tokens)) for alpha in alphas]),
            "primary_probability": chosen(first),
            "refined_probability": chosen(second),
        }
    return measures


def _by_region(row: list[float], result: Explanation, closed: Outline | None) -> dict[str, Any]:
    """Cut the padding off a branch's attention, and name its parts."""
    (image, *rest), boxes, cells = row, len(result["boxes"]), len(result["cells"])
    if closed:
        weights = {obj.box: weight for obj, weight in zip(closed.objects, rest, strict=False)}
        rest = [weights.get(box, 0.0) for box in range(boxes)] + [0.0] * cells
    return {"image": image, "boxes": rest[:boxes], "cells": rest[boxes : boxes + cells]}


def _split_gates(gates: Tensor, scenes: SceneBatch) -> list[list[Tensor]]:
    """Split a batch's gates by image and by direction."""
    edge_index, _, directions = scenes.edges()
    owners = scenes.owner[edge_index[1]]
    return [
        [gates[(owners == image) & (directions == direction)].cpu() for direction in Direction]
        for image in range(len(scenes))
    ]


def _add_gates(result: Explanation, graph: HeteroData, gates: list[Tensor]) -> None:
    forward, backward, loops = gates
    among_forward = (graph[EDGE].direction == Direction.FORWARD).cumsum(0) - 1
    order = among_forward[edges_by_score(graph)].tolist()
    for relation, row in zip(result["relations"], order, strict=True):
        relation["gates"] = {"forward": decimals(forward[row]), "backward": decimals(backward[row])}
    for row, box in enumerate(result["boxes"], start=1):  # the whole image comes first
        box["self_gate"] = decimals(loops[row])
