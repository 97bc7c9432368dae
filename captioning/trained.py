"""A run's model, with all that it needs to go from a photo to a sentence."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from functools import cached_property
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor
from torch_geometric.data import HeteroData

from captioning.config import CaptionConfig
from captioning.data.batch import collate_scenes
from captioning.data.synthetic import NAME as SYNTHETIC
from captioning.data.vocabulary import Vocabulary
from captioning.nn.transformer import TransformerState
from captioning.nn.visrelnet import build_model
from captioning.search.beam import beam_search
from relgraph.errors import InputError
from relgraph.io.files import expecting
from relgraph.io.store import RegionStore, check_recipe, require_recipe
from relgraph.regions.extraction import BATCH_SIZE
from relgraph.regions.extractor import RegionExtractor
from relgraph.relations.labeller import MotifsLabeller
from relgraph.relations.model import RelationModel
from relgraph.runtime import chunks, default_device
from relgraph.settings import load_config
from relgraph.training.run import Run

STARTER = Path(__file__).parent / "starter"
SEARCH_BATCH = 50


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
        self.network = build_model(
            config.model, channels, len(self.predicates), len(self.vocabulary)
        )
        self.recipe = {"source": SYNTHETIC} if self.synthetic else asdict(config.regions)
        self.extractor = RegionExtractor(config.regions)

    @classmethod
    def load(cls, path: str | Path | None = None) -> "TrainedModel":
        run = Run(STARTER if path is None else path, "captioning")
        model = cls(run, load_config(CaptionConfig, run.config))
        run.load_weights(model.network)
        model.network.to(default_device()).eval()
        return model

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

    def captions(self, graphs: Iterable[HeteroData]) -> Iterator[tuple[str, str]]:
        """Yield each graph's image id and caption."""
        for batch in chunks(graphs, SEARCH_BATCH):
            yield from zip((graph.image_id for graph in batch), self._search(batch), strict=True)

    @torch.no_grad()
    def _search(self, graphs: Sequence[HeteroData]) -> list[str]:
        decoder, search = self.network.decoder, self.config.search
        device = decoder.bias.device

        def step(tokens: Tensor, state: TransformerState) -> tuple[Tensor, TransformerState]:
            hidden, state = decoder.step(tokens, state)
            return decoder.logits(hidden).float().log_softmax(-1), state

        memory = self.network.encoder(collate_scenes(graphs, self.config.model.cells).to(device))
        tokens, _ = beam_search(
            step, decoder.start(memory, search.beam_size), len(graphs), search, device
        )
        return [self.vocabulary.decode(row) for row in tokens.tolist()]
