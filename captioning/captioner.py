""":class:`Captioner`: a run's model, with all that it needs to go from a photo to a sentence."""

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch_geometric.data import HeteroData

from captioning.config import CaptionConfig, locate_all
from captioning.data.batch import CaptionBatch, collate_captions
from captioning.data.tokenizer import tokenize, words_of
from captioning.data.vocabulary import SPECIAL, Vocabulary
from captioning.explanation import Explanation, explain_captions
from captioning.inputs import GraphAdapter, RunInputs
from captioning.nn.model import CaptionModel
from captioning.steering.doubts import Evidence
from captioning.steering.mentions import Mention, find_mentions
from captioning.steering.planning import Objects, Phrases, Request, chosen_boxes
from captioning.steering.writer import SEARCH_BATCH, Candidate, Sentence, Writer
from relgraph.devices import PhotoPrecision
from relgraph.errors import InputError
from relgraph.files import expecting
from relgraph.graph import Names
from relgraph.io.graph_files import load_graph, names_graph_file
from relgraph.io.photos import Photo
from relgraph.pipeline import SceneGraphGenerator
from relgraph.regions.extractor import shared_extractor
from relgraph.relations.labellers import StoredEdges
from relgraph.runs.folder import Run
from relgraph.runs.settings import override
from relgraph.runtime import chunks

FREE = Request()


class Captioned(NamedTuple):
    """A graph and its ``search.n_best`` captions, the best first."""

    graph: HeteroData
    candidates: list[Candidate]
    explanation: Explanation | None = None

    @property
    def caption(self) -> str:
        return self.candidates[0].caption


class Captioner(RunInputs):
    """A trained captioner. Get one from :meth:`load`.

    Training builds an untrained one, for the data that its ``run`` has recorded.

    >>> Captioner.load().caption("photo.jpg")
    'a dog runs through the snow'
    """

    config: CaptionConfig
    """The run's settings."""

    def __init__(self, run: Run, config: CaptionConfig, precision: PhotoPrecision = "auto") -> None:
        super().__init__(run, config)
        sizes = self.channels, len(self.predicates), len(self.vocabulary)
        names = self._recorded_names() if config.model.encoder_class.reads_names else None
        self.network: CaptionModel = CaptionModel(
            config.model, *sizes, config.region_tasks, names, self.vocabulary
        )
        """The PyTorch module, on its device and in evaluation mode; of an ensemble, the first."""
        self.extractor = shared_extractor(
            self.regions.with_revisions(self.recipe.revisions), precision
        )

    @classmethod
    def load(
        cls,
        path: str | Path | Sequence[str | Path] | None = None,
        *,
        search: Mapping[str, object] | None = None,
        precision: PhotoPrecision = "auto",
    ) -> Self:
        """Load a run made by ``captioning train``; by default, the starter model.

        Args:
            path: A run or its name on the Hugging Face hub, or several, which make an ensemble.
            search: Values that replace the run's ``search`` settings, such as ``{"n_best": 3}``.
            precision: That of the detector and the backbone.
        """
        first, *partners = members = [cls.from_run(run, precision) for run in locate_all(path)]
        for member in members:
            if not member.config.learns_to_caption:
                raise InputError(
                    f"{member.run.path}: is only pretrained; train on from it with --init"
                )
        for partner in partners:
            first._join(partner)
        return first._with_search(search)

    @property
    def tokens(self) -> Vocabulary:
        """What the decoder reads and writes: the run's words, unless it has pieces of its own.

        :meta private:
        """
        return self.network.decoder.pieces or self.vocabulary

    @property
    def words(self) -> list[str]:
        """The word for each of the network's logits; of a language model, the sub-word token."""
        return [*SPECIAL, *self.tokens.words]

    @cached_property
    def generator(self) -> SceneGraphGenerator:
        """Makes a photo's graph in the way that the training graphs were made.

        :meta private:
        """
        self.recipe.require_photos_fit(self.run.path)
        labeller = self.labeller
        if isinstance(labeller, StoredEdges):
            raise InputError(
                f"{self.run.path}: reads the stored edges {labeller.name!r}, which a photo lacks; "
                "give --store, after `relgraph extract` and "
                f"`relgraph label STORE --edges FILE --name {labeller.name}`"
            )
        return SceneGraphGenerator.from_parts(self.extractor, labeller)

    @cached_property
    def adapt(self) -> GraphAdapter:
        """Turns a user's graph into the one that this model, or its ensemble, reads.

        :meta private:
        """
        predicates = self.edge_reader.predicates if self.edge_reader else None
        return GraphAdapter(self.recipe, self.extractor, predicates, self.config.model.steering)

    def batch(
        self, photos: Sequence[Photo | HeteroData], captions: Sequence[Sequence[str]]
    ) -> CaptionBatch:
        """Make the input of :attr:`network` from photos or graphs, and each one's captions."""
        lists = all(texts and not isinstance(texts, str) for texts in captions)
        if not (lists and 0 < len(photos) == len(captions)):
            raise InputError("batch takes a list of photos, and for each a list of its captions")
        encode, max_words = self.tokens.encode, self.config.text.max_words
        tokens = [[encode(tokenize(text), max_words) for text in texts] for texts in captions]
        scenes = self.network.collate([self._graph(photo) for photo in photos])
        batch = CaptionBatch(scenes, collate_captions(tokens), torch.arange(len(photos)))
        return batch.to(self.device)

    def graph(self, photo: Photo) -> HeteroData:
        """Return the scene graph that this captioner reads for a file or a Pillow image."""
        return self.generator.predict(photo)

    def caption(
        self,
        photo: Photo | HeteroData,
        *,
        require: Phrases = (),
        about: Objects = (),
        follow: bool = False,
        sentences: int | None = None,
        search: Mapping[str, object] | None = None,
    ) -> str:
        """Caption a photo or a scene graph.

        Args:
            photo: A file, a Pillow image, a scene graph or a graph file. Features that a graph
                lacks, or that an edit has made stale, are computed from ``graph.photo``.
            require: Words or phrases that the caption must contain, such as ``["red kite"]``.
            about: Objects of the graph to write about, by name, by their box's number, or by a
                phrase such as "the man on the left".
            follow: Say what the graph says, with or without its photo, in as many sentences as
                that takes.
            sentences: Write up to this many, each about another part of the graph.
            search: Search settings for this call alone, such as ``{"beam_size": 1}``.
        """
        [result] = self._caption([photo], Request(require, about, follow, sentences), search)
        return result.caption

    def caption_many(
        self,
        photos: Iterable[Photo | HeteroData],
        *,
        require: Phrases = (),
        about: Objects = (),
        follow: bool = False,
        sentences: int | None = None,
        search: Mapping[str, object] | None = None,
    ) -> list[str]:
        """Caption each in turn, searching in batches."""
        if isinstance(photos, str):
            raise TypeError("caption_many takes a list of photos; for one photo, use caption")
        results = self._caption(photos, Request(require, about, follow, sentences), search)
        return [result.caption for result in results]

    def candidates(
        self,
        photo: Photo | HeteroData,
        *,
        require: Phrases = (),
        about: Objects = (),
        follow: bool = False,
        sentences: int | None = None,
        search: Mapping[str, object] | None = None,
    ) -> list[tuple[str, float]]:
        """Return the ``n_best`` captions with their scores, the best first."""
        [result] = self._caption([photo], Request(require, about, follow, sentences), search)
        return [(caption, score) for caption, score in result.candidates]

    def confidence(self, photo: Photo | HeteroData, caption: str) -> float | None:
        """Estimate the chance that a ``caption`` says nothing false, by what the graph bears out.

        Of several sentences, the least sure counts. It is ``None`` unless this model writes
        English, and reads graphs with relations.
        """
        if not (self.vocabulary.english and self.edge_reader):
            return None
        evidence = Evidence(self._scene_graph(photo))
        return min(evidence.confidence(words_of(text)) for text in caption.split(". "))

    def explain(
        self,
        photo: Photo | HeteroData,
        *,
        require: Phrases = (),
        about: Objects = (),
        follow: bool = False,
        sentences: int | None = None,
        search: Mapping[str, object] | None = None,
    ) -> dict[str, Any]:
        """Caption a photo, and return what the model attended to for each word, as plain data.

        It is the layout of ``relgraph graph --json`` with ``caption``, ``cells``, ``words`` and the
        edges' gates added; ``docs/explanations.md`` lists the keys.
        """
        request = Request(require, about, follow, sentences)
        [result] = self._caption([photo], request, search, explain=1)
        assert result.explanation
        return result.explanation

    def mentions(
        self, photo: Photo | HeteroData, caption: str, *, about: Objects = ()
    ) -> list[Mention]:
        """Return each noun phrase of any English ``caption``, with its box in the graph.

        A mention has ``words``, their ``span`` in the caption, the number of its ``box``, the
        ``others`` of a plural, and the ``xyxy`` around them. ``box`` and ``xyxy`` are ``None`` if
        no box fits. Give the ``about`` that the caption was written with, to tell like boxes apart.
        """
        graph = self._scene_graph(photo)
        return find_mentions(graph, caption, chosen_boxes(graph, Request(about=about).objects))

    def writer(self, request: Request = FREE) -> Writer:
        """Make the writer of this model's sentences, or its ensemble's.

        :meta private:
        """
        networks = [member.network for member in self.members]
        return Writer(networks, self.tokens, self.config, request)

    def stream(
        self,
        graphs: Iterable[HeteroData],
        request: Request = FREE,
        broken: dict[str, str] | None = None,
        explain: int = 0,
    ) -> Iterator[Captioned]:
        """Caption graphs that suit the model as they are, in order, searching in batches.

        Args:
            broken: Gets the cause for each graph that the request does not suit, which is then
                left out and raises no error.
            explain: Also explain the best captions of the first so many.

        :meta private:
        """
        writer = self.writer(request)
        if explain and self.partners:
            raise InputError("an ensemble has no one attention to show; explain one run at a time")
        for plans in chunks(_planned(writer, graphs, broken), SEARCH_BATCH):
            writer.write(plans)
            explanations = iter(explain_captions(writer, plans)[:explain] if explain > 0 else ())
            explain -= len(plans)
            for plan in plans:
                yield Captioned(plan[0].graph, writer.candidates(plan), next(explanations, None))

    def _caption(
        self,
        photos: Iterable[Photo | HeteroData],
        request: Request,
        search: Mapping[str, object] | None,
        explain: int = 0,
    ) -> Iterator[Captioned]:
        graphs = (self._graph(photo, request.follow) for photo in photos)
        return self._with_search(search).stream(graphs, request, explain=explain)

    def _graph(self, photo: Photo | HeteroData, follow: bool = False) -> HeteroData:
        if isinstance(photo := _opened(photo), HeteroData):
            return self.adapt(photo, follow=follow)
        return self.graph(photo)

    def _scene_graph(self, photo: Photo | HeteroData) -> HeteroData:
        """Return a graph as it is, whether or not it has the features that the model reads."""
        graph = _opened(photo)
        return graph if isinstance(graph, HeteroData) else self.graph(graph)

    def _with_search(self, settings: Mapping[str, object] | None) -> Self:
        """Return the same model with other ``search`` settings. Nothing is loaded again."""
        if not settings:
            return self
        other = copy.copy(self)
        other.config = replace(self.config, search=override(self.config.search, settings, "search"))
        return other

    def _join(self, partner: Self) -> None:
        """Add a model to the ensemble, which searches as its first member does."""
        path, reader = partner.run.path, self.edge_reader
        self.recipe.check_features(path, partner.recipe)
        if partner.tokens.words != self.tokens.words:
            raise InputError(f"{path}: has another vocabulary than {self.run.path}")
        if reader and partner.edge_reader and _edges(partner) != _edges(reader):
            raise InputError(f"{path}: has another labeller than {reader.run.path}")
        self.partners.append(partner)

    def _recorded_names(self) -> Names:
        with expecting(self.run.path / "names.json", "a run's record"):
            record = self.run.read("names")
            return Names(tuple(record["classes"]), self.predicates, tuple(record["attributes"]))


def _edges(model: RunInputs) -> object:
    """Return what must be equal for two models to read the same edges."""
    return model.labeller and model.labeller.name, model.predicates


def _planned(
    writer: Writer, graphs: Iterable[HeteroData], broken: dict[str, str] | None
) -> Iterator[list[Sentence]]:
    for number, graph in enumerate(graphs):
        try:
            yield writer.plan(graph)
        except InputError as error:
            if broken is None:
                raise
            broken[f"request {number}"] = str(error)


def _opened(photo: Photo | HeteroData) -> Photo | HeteroData:
    return load_graph(photo) if isinstance(photo, str | Path) and names_graph_file(photo) else photo
