"""Training a retrieval model, and CEDAR's losses."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from captioning.config import RetrievalConfig
from captioning.config.model import ConsensusConfig
from captioning.config.stages import RankConfig
from captioning.data.readers.columns import Columns
from captioning.data.sets import Example, given_set
from captioning.retrieval.data import ConceptGraph, PairBatch
from captioning.retrieval.model import Cedar
from captioning.retrieval.retriever import Retriever
from captioning.retrieval.zero_shot import require_text_space
from captioning.training.prepare import log_size, prepare, resolve, sample_features, training_config
from relgraph.files import as_path
from relgraph.runs.folder import Run
from relgraph.training.history import Callback
from relgraph.training.loop import fit
from relgraph.training.stage import Stage, Term
from relgraph.training.trackers import require_trackers


def train_retriever(
    config: str | Path,
    out: str | Path,
    *,
    captions: str | Path | None = None,
    photos: str | Path | None = None,
    store: str | Path | None = None,
    skip_corrupt: bool = False,
    settings: Mapping[str, object] | None = None,
    columns: Columns = None,
    callback: Callback | None = None,
) -> None:
    """Do what ``captioning train`` does with a retrieval config, such as ``"cedar_siglip"``.

    The arguments are those of :func:`train_captioner`.
    """
    given = given_set(captions, photos, store, None, skip_corrupt, columns)
    out = as_path(out)
    train_cedar(training_config([RetrievalConfig], config, out, settings, given), out, callback)


def train_cedar(config: RetrievalConfig, out: Path, callback: Callback | None = None) -> None:
    """Train by a loaded config, or resume."""
    require_trackers(config.runtime)
    config, recipe = resolve(config, out)
    if config.model.backbone.enabled:
        require_text_space("model.backbone.enabled", recipe)
    with Run.begin(out, config) as run:
        training, validation = prepare(run, config, recipe)
        if config.model.consensus.enabled:
            run.record("concepts", asdict(_concepts(run, training, config.model.consensus)))

        torch.manual_seed(config.seed)
        model = Retriever(run, config)
        network = model.network
        network.image.nodes.standardize.fit(sample_features(training, config.model.cells))
        learnt, scored = model.corpus(training), model.corpus(validation)
        concepts = len(model.concept_graph.words) if model.concept_graph else 0
        words = f"{len(model.vocabulary.words)} words, {concepts} concepts"
        log_size(model, len(learnt), len(scored), words)
        stage = Stage(
            "rank",
            config.rank,
            network,
            Ranking(network, config.rank),
            len(learnt),
            learnt.pairs,
            partial(model.recall, scored),
            "mean_recall",
            val_images=len(scored),
            load_val_batch=scored.pairs,
        )
        fit([stage], run, config.seed, config.runtime, callback)


def _concepts(run: Run, training: Sequence[Example], config: ConsensusConfig) -> ConceptGraph:
    known = {word: word for word in run.read("vocabulary")["words"]}  # one copy of each string
    images = [
        tuple({known[word] for words in captions for word in words if word in known})
        for example in training
        if (captions := example.words())
    ]
    return ConceptGraph.build(images, known, config.concepts, config.neighbours)


class Ranking(nn.Module):
    """A ranking loss at each level, and a KL term; each is a mean over the batch's captions."""

    def __init__(self, model: Cedar, config: RankConfig) -> None:
        super().__init__()
        self.model, self.config = model, config

    def forward(self, batch: PairBatch) -> dict[str, Term]:
        model, weights, captions = self.model, self.config.weights, len(batch.image)
        concepts = model.concepts()
        images = model.embed_images(batch.scenes, concepts)
        texts = model.embed_texts(batch.texts, concepts)
        terms = {}
        for level in ("fused", "instance", "consensus") if model.consensus else ("fused",):
            if weight := getattr(weights, level):
                vectors = getattr(images, level), getattr(texts, level)
                temperature = self.config.temperature
                if level == "fused" and model.backbone:
                    temperature = self.config.backbone_temperature
                losses = ranking_losses(*vectors, batch.image, temperature)
                terms[level] = Term(losses.sum(), captions, weight)
        if weights.kl and images.attention is not None and texts.attention is not None:
            losses = divergences(texts.attention, images.attention[batch.image])
            terms["kl"] = Term(losses.sum(), captions, weights.kl)
        return terms


def ranking_losses(images: Tensor, texts: Tensor, image: Tensor, temperature: float) -> Tensor:
    """For each caption, the mean of two cross-entropies over the batch.

    The caption picks its image among all images, and that image picks the caption among those of
    the other images: its own other captions are no rivals.
    """
    with torch.autocast(images.device.type, enabled=False):
        scores = texts @ images.T / temperature  # [captions, images]
    matching = image[:, None] == torch.arange(len(images), device=image.device)
    right = scores.gather(1, image[:, None])[:, 0]
    # Not -inf, whose gradient is NaN for a batch of one image.
    rivals = scores.masked_fill(matching, torch.finfo(scores.dtype).min).logsumexp(0)
    return (scores.logsumexp(1) - right + F.softplus(rivals[image] - right)) / 2


def divergences(texts: Tensor, images: Tensor) -> Tensor:
    """KL(text, image) for each pair of rows: the image has to cover what its caption says."""
    least = torch.finfo(texts.dtype).tiny
    return (texts * (texts.clamp(min=least).log() - images.clamp(min=least).log())).sum(-1)
