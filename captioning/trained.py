"""A run's model, with all that it needs to go from a photo to a sentence."""

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import torch
from PIL import Image
from torch_geometric.data import HeteroData

from captioning.config import CaptionConfig
from captioning.data.batch import collate_scenes
from captioning.data.synthetic import NAME as SYNTHETIC
from captioning.data.vocabulary import Vocabulary
from captioning.nn.model import CaptionModel
from captioning.search.decode import decode
from relgraph.errors import InputError
from relgraph.io.files import expecting
from relgraph.io.store import RegionStore, check_recipe, require_recipe
from relgraph.regions.extraction import BATCH_SIZE
from relgraph.regions.extractor import RegionExtractor
from relgraph.relations.labeller import MotifsLabeller
from relgraph.relations.model import RelationModel
from relgraph.runtime import autocast, chunks, default_device
from relgraph.settings import load_config
from relgraph.splits import fingerprint
from relgraph.training.run import Run

STARTER = Path(__file__).parent / "starter"
SEARCH_BATCH = 50


class Candidate(NamedTuple):
    caption: str
    score: float  # its log-probability, normalised for length by eq. 31


class TrainedModel:
    """A run's model and the recipe of its inputs. :class:`Captioner` is its public face."""

    def __init__(self, run: Run, config: CaptionConfig) -> None:
        """Build an untrained model for the data that ``run`` has recorded."""
        self.run, self.config = run, config
        with expecting(run.path, "a captioning run"):
            self.vocabulary = Vocabulary(run.read("vocabulary")["words"])
            recipe = run.read("recipe")
            self.synthetic = recipe["source"] == SYNTHETIC
            channels, self.predicates = recipe["channels"], tuple(recipe["predicates"])
        self.network = CaptionModel(
            config.model, channels, len(self.predicates), len(self.vocabulary), config.region_tasks
        )
        self.partners: list[TrainedModel] = []  # the rest of an ensemble
        self.recipe = {"source": SYNTHETIC} if self.synthetic else asdict(config.regions)
        self.extractor = RegionExtractor(config.regions)

    @classmethod
    def load(cls, path: str | Path | None = None) -> "TrainedModel":
        run = Run(STARTER if path is None else path, "captioning")
        model = cls(run, load_config(CaptionConfig, run.config))
        run.load_weights(model.network)
        model.network.to(default_device()).eval()
        return model

    @classmethod
    def load_to_caption(cls, paths: Sequence[str | Path]) -> "TrainedModel":
        """No run is the starter; several are an ensemble, which searches as the first does."""
        first, *partners = models = [cls.load(path) for path in paths] or [cls.load()]
        for model in models:
            if model.config.stages.keys() == {"pretrain"}:
                raise InputError(
                    f"{model.run.path}: is only pretrained; train on from it with --init"
                )
        for model in partners:
            check_recipe(str(model.run.path), model.recipe, first.recipe)
            if model.vocabulary.words != first.vocabulary.words:
                raise InputError(f"{model.run.path}: has another vocabulary than {first.run.path}")
            if not first.synthetic and model.labeller.name != first.labeller.name:
                raise InputError(f"{model.run.path}: has another labeller than {first.run.path}")
        first.partners = partners
        return first

    @property
    def home(self) -> Path:
        """The run that holds this model's stores: for an earlier stage, the run around it."""
        path = self.run.path.resolve()
        return path.parent.parent if path.parent.name == "stages" else self.run.path

    @cached_property
    def labeller(self) -> MotifsLabeller:
        if self.synthetic:
            raise InputError(
                f"{self.run.path}: was trained on synthetic scenes, and cannot caption photos"
            )
        return MotifsLabeller(RelationModel.load(self.run.path / "labeller"))

    def photo_graphs(self, photos: Iterable[tuple[str, Image.Image]]) -> Iterator[HeteroData]:
        labeller = self.labeller
        for batch in chunks(photos, BATCH_SIZE):
            yield from map(labeller, self.extractor(dict(batch)))

    def stored_graphs(self, path: Path) -> Iterator[HeteroData]:
        """A store's graphs with this run's edges. Nothing is written, so it may be read-only."""
        store = RegionStore(path, edges=None)
        require_recipe(path, self.recipe)
        edges = SYNTHETIC if self.synthetic else self.labeller.name
        if self.synthetic or edges in store.edge_sets:
            return iter(RegionStore(path, edges))
        return map(self.labeller, store)

    def checked(self, graph: HeteroData) -> HeteroData:
        """Refuse a user's graph unless it was made as this model's training graphs were."""
        check_recipe(graph.image_id, json.loads(graph.recipe), self.recipe)
        if graph.names.predicates != self.predicates:
            raise InputError(f"{graph.image_id}: lacks this model's edges; use Captioner.graph")
        return graph

    def captions(self, graphs: Iterable[HeteroData]) -> Iterator[tuple[str, list[Candidate]]]:
        """Yield each graph's image id and its ``search.n_best`` captions, the best first."""
        for batch in chunks(graphs, SEARCH_BATCH):
            yield from zip((graph.image_id for graph in batch), self._search(batch), strict=True)

    def _search(self, graphs: Sequence[HeteroData]) -> list[list[Candidate]]:
        search, device = self.config.search, self.network.decoder.embedding.weight.device
        seed = fingerprint([search.seed, [graph.image_id for graph in graphs]])
        members = [
            (model.network, collate_scenes(graphs, model.config.model.cells).to(device))
            for model in (self, *self.partners)
        ]
        with autocast(device, self.config.runtime.precision):
            found = decode(members, search, torch.Generator(device).manual_seed(int(seed, 16)))
        return [
            [
                Candidate(self.vocabulary.decode(tokens), score)
                for tokens, score in zip(rows, scores, strict=True)
                if score != -math.inf
            ]
            for rows, scores in zip(found.tokens.tolist(), found.scores.tolist(), strict=True)
        ]
