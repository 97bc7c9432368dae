"""Writing sentences: searching for candidates, and keeping those that suit the graph."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch_geometric.data import HeteroData

from captioning.config import CaptionConfig
from captioning.data.batch import SceneBatch
from captioning.data.tokenizer import detokenize, words_of
from captioning.data.vocabulary import UNK, Vocabulary
from captioning.decoding import decode
from captioning.decoding.constraints import Required, most_tokens
from captioning.nn.kernels import Prepared, prepared_weights
from captioning.nn.model import CaptionModel
from captioning.steering.doubts import Evidence
from captioning.steering.encoder import SteerableEncoder
from captioning.steering.outline import PREDICATE, Outline, in_phrases, into_slots, reword
from captioning.steering.plain import plain_sentence
from captioning.steering.planning import Request, closed_part, further, plan
from captioning.steering.reading import is_faithful
from captioning.steering.spelling import as_written, spellings, texts_of
from relgraph.devices import announce, autocast, mixed_dtype
from relgraph.digests import short_digest
from relgraph.errors import InputError, if_memory_runs_out
from relgraph.graph import require_finite
from relgraph.language.english import Words, says, with_right_articles
from relgraph.language.parsing import name_and_attributes, noun_phrases
from relgraph.language.sentences import with_verb
from relgraph.runtime import chunks

SEARCH_BATCH, CONSTRAINED_BATCH = 50, 10


class Candidate(NamedTuple):
    caption: str
    score: float  # its log-probability, normalised for length by eq. 31, less any penalty


class Hypothesis(NamedTuple):
    words: list[str]
    score: float
    tokens: list[int]  # one for each word or piece of one, and perhaps the end and padding


@dataclass
class Sentence:
    """One sentence about a graph: what it is to say and, once searched, how it might."""

    graph: HeteroData
    outline: Outline | None
    required: list[Words] = field(default_factory=list)
    found: list[Hypothesis] = field(default_factory=list)  # the best first
    plain: bool = False  # whether it was written from the outline, for want of a faithful one

    @property
    def words(self) -> list[str]:
        """The best that was found."""
        return self.found[0].words

    @property
    def phrases(self) -> list[Words]:
        wanted = (words for _, words in self.outline.phrases()) if self.outline else ()
        return list(dict.fromkeys(filter(None, (*self.required, *wanted))))

    @property
    def complete(self) -> bool:
        return bool(self.found) and all(says(one.words, *self.phrases) for one in self.found)


class Writer:
    """Captions graphs with one network, or an ensemble's, as one ``request`` asks."""

    def __init__(
        self,
        networks: Sequence[CaptionModel],
        vocabulary: Vocabulary,
        config: CaptionConfig,
        request: Request,
    ) -> None:
        self.networks, self.vocabulary, self.request = networks, vocabulary, request
        self.search, self.precision = config.search, config.runtime.precision
        self.steerable = config.model.steering
        self.reads_back = self.steerable and vocabulary.english  # only English can be parsed
        self.device = networks[0].decoder.embedding.weight.device
        self.weights = Prepared()  # for all its batches, so the networks must not learn meanwhile
        self.required = list(dict.fromkeys(map(words_of, request.required)))
        if () in self.required:
            raise InputError(f"each required phrase needs a word: {request.require!r:.200}")
        if self.required and self.search.method != "beam":
            raise InputError(f"required words need --search.method beam, not {self.search.method}")
        self._require_room(self.required)
        if not self.steerable and (request.follow or (request.sentences or 1) > 1):
            raise InputError(
                "this model does not read a graph's words; to follow a graph, or to write several "
                "sentences, use the starter or train with --model.steering true"
            )
        if not self.steerable and request.objects and self.search.method != "beam":
            raise InputError("with this model, a caption about objects needs --search.method beam")

    def plan(self, graph: HeteroData) -> list[Sentence]:
        """Plan the sentences to begin with, or refuse a request that does not suit the graph."""
        require_finite(graph)
        if not (self.steerable or self.request.objects):
            return [Sentence(graph, None, self.required)]
        outlines = plan(graph, self.request, self.search.max_words)
        sentences = [Sentence(graph, outline) for outline in outlines]
        nouns = [words for o in outlines for role, words in o.phrases() if role != PREDICATE]
        for phrase in self.required:  # into the sentence that has it anyway, or else the first
            if not any(phrase in in_phrases(words, [phrase]) for words in nouns):
                owner = next((s for s in sentences if phrase in s.phrases), sentences[0])
                owner.required.append(phrase)
        self._require_room(sentences[0].phrases)
        return sentences

    def write(self, plans: Sequence[list[Sentence]]) -> None:
        """Search for each graph's planned sentences, and add any further ones asked for."""
        self._write([sentence for sentences in plans for sentence in sentences])
        if not self.request.follow and (more := (self.request.sentences or 1) - 1):
            for sentences in plans:
                graph, said = sentences[0].graph, detokenize(sentences[0].words)
                outlines = further(graph, said, more, self.search.max_words)
                sentences += [Sentence(graph, outline) for outline in outlines]
            self._write([sentence for sentences in plans for sentence in sentences[1:]])
        for sentences in plans if self.reads_back else ():
            if max(len(sentences), self.request.sentences or 1) > 1:
                for sentence in sentences:
                    self._make_whole(sentence)

    def _write(self, sentences: Sequence[Sentence]) -> None:
        """Decode, where possible without constraints: they are slow, and strain the grammar."""
        free = [s for s in sentences if not (s.required if self.steerable else s.phrases)]
        self.decode_unconstrained(free)
        self.finish(sentences)

    def finish(self, sentences: Sequence[Sentence]) -> None:
        """Leave each sentence only candidates that do what was asked."""
        if not self.reads_back:
            return self.decode_constrained(sentences)
        self.decode_constrained([s for s in sentences if s.required])
        steered = []
        for sentence in sentences:
            assert sentence.outline
            if any(obj.wanted and obj.name for obj in sentence.outline.objects):
                steered.append(sentence)
            else:
                self._rank(sentence)
        self._follow(steered)

    def _rank(self, sentence: Sentence) -> None:
        """Mark free candidates down for their repeats, and for what the graph does not bear out."""
        penalty = Evidence(sentence.graph).penalty
        marked = (h._replace(score=h.score - penalty(h.words)) for h in sentence.found)
        sentence.found = sorted(marked, key=lambda hypothesis: -hypothesis.score)

    def _follow(self, sentences: Sequence[Sentence]) -> None:
        """Keep faithful candidates. Failing that, try without the photo, and then write plainly."""
        again = []
        for sentence in sentences:
            outline, required = sentence.outline, sentence.required
            assert outline
            sentence.found = [h for h in sentence.found if is_faithful(h.words, outline, required)]
            if sentence.found:
                continue
            if not outline.closed:
                sentence.outline = closed_part(sentence.graph, outline)
                again.append(sentence)
            else:
                words = plain_sentence(outline, required)
                sentence.found, sentence.plain = [self._of_words(words, 0.0, sentence)], True
        if again:
            self._write(again)

    def _make_whole(self, sentence: Sentence) -> None:
        names = sentence.outline.labels() if sentence.outline else ()
        for rank, (words, score, _) in enumerate(() if sentence.plain else sentence.found):
            if says(whole := with_verb(words, names), *sentence.required):
                sentence.found[rank] = self._of_words(whole, score, sentence)

    def _of_words(self, words: list[str], score: float, sentence: Sentence) -> Hypothesis:
        tokens = self.vocabulary.tokens(reword(words, self._slots(sentence)))
        return Hypothesis(words, score, tokens)

    def decode_unconstrained(self, sentences: Sequence[Sentence]) -> None:
        for batch in chunks(sentences, SEARCH_BATCH):
            self._search(batch, constrained=False)

    def decode_constrained(self, sentences: Sequence[Sentence]) -> None:
        """Search with their phrases required, for those that have not said them all."""
        if self.search.method != "beam":
            return
        unmet = [s for s in sentences if not s.complete]
        unmet.sort(key=lambda s: sum(map(len, s.phrases)))  # a batch costs what its longest does
        for batch in chunks(unmet, CONSTRAINED_BATCH):
            self._search(batch, constrained=True)

    def _slots(self, sentence: Sentence) -> dict[str, Words]:
        """Give a steerable model a stand-in for each wanted word that it lacks."""
        words = sentence.outline.words() if sentence.outline and self.steerable else ()
        return into_slots([word for word in words if word not in self.vocabulary.numbers])

    def _search(self, sentences: Sequence[Sentence], constrained: bool) -> None:
        vocabulary, required = self.vocabulary, None
        if constrained:
            phrases = [[reword(words, self._slots(s)) for words in s.phrases] for s in sentences]
            vocabulary = vocabulary.including(w for row in phrases for words in row for w in words)
            tokens = [list(map(vocabulary.tokens, row)) for row in phrases]
            spelling = self.networks[0].decoder.spelling
            required = Required(tokens, len(self.vocabulary), self.device, spelling)
        seed = short_digest([self.search.seed, [sentence.graph.image_id for sentence in sentences]])
        generator = torch.Generator(self.device).manual_seed(int(seed, 16))
        members = [(network, self.scenes(network, sentences)) for network in self.networks]
        announce("captioning", self.device, mixed_dtype(self.precision, self.device))
        whole_beam = self.reads_back and self.search.method == "beam"
        search = replace(self.search, n_best=self.search.beam_size) if whole_beam else self.search
        advice = "lower --search.beam_size, --search.n_best or --search.max_words"
        with (
            autocast(self.device, self.precision),
            prepared_weights(self.weights),
            if_memory_runs_out(advice),
        ):
            found = decode(members, search, generator, required)
        results = zip(sentences, found.tokens.tolist(), found.scores.tolist(), strict=True)
        for sentence, rows, scores in results:
            sentence.found = [
                Hypothesis(self.spelt(row, sentence, vocabulary), score, row)
                for row, score in zip(rows, scores, strict=True)
                if score != -math.inf
            ]
            if any(map(math.isnan, scores)) or not (sentence.found or constrained):
                raise InputError(
                    f"image {sentence.graph.image_id}: the model computes NaN or infinity; "
                    "its weights or this image's features may be damaged"
                )

    def scenes(self, network: CaptionModel, sentences: Sequence[Sentence]) -> SceneBatch:
        outlines = [s.outline.reworded(self._slots(s)) for s in sentences if s.outline]
        graphs = [sentence.graph for sentence in sentences]
        if isinstance(network.encoder, SteerableEncoder) and outlines:
            return network.encoder.collate_outlines(outlines, graphs).to(self.device)
        return network.collate(graphs).to(self.device)

    def spelt(
        self, tokens: Sequence[int], sentence: Sentence, vocabulary: Vocabulary | None = None
    ) -> list[str]:
        """Spell tokens, and mend the articles: a model cannot tell how a slot's word begins."""
        meant = {slot: word for word, (slot,) in self._slots(sentence).items()}
        words = [meant.get(word, word) for word in (vocabulary or self.vocabulary).spell(tokens)]
        if not (sentence.outline and self.steerable and self.vocabulary.english):
            return words
        articles = {obj.name: obj.article for obj in sentence.outline.objects if obj.article}
        for start, stop, _ in noun_phrases(words) if articles else ():
            if words[start] in ("a", "an"):
                name, _ = name_and_attributes(words[start:stop])
                words[start] = articles.get(name, words[start])
        righted = with_right_articles(words)
        spoilt = any(says(words, p) and not says(righted, p) for p in sentence.phrases)
        return words if spoilt else righted

    def candidates(self, sentences: Sequence[Sentence]) -> list[Candidate]:
        """Join the sentences rank by rank, each caption with the mean of their scores."""
        texts = [*self.request.required, *self.request.objects]
        if self.steerable or self.request.objects:
            texts += texts_of(sentences[0].graph)
        forms = spellings(texts, self.vocabulary)
        ranks = zip(*(s.found[: self.search.n_best] for s in sentences), strict=False)
        return [
            Candidate(
                ". ".join(as_written(one.words, forms) for one in rank),
                sum(one.score for one in rank) / len(rank),
            )
            for rank in ranks
        ]

    def _require_room(self, phrases: Sequence[Words]) -> None:
        if (count := sum(map(len, phrases))) > (most := self.search.max_words):
            raise InputError(f"{count} words are required, but search.max_words is {most}")
        if spelling := self.networks[0].decoder.spelling:
            words = [word for phrase in phrases for word in phrase]
            if lost := next((w for w in words if UNK in self.vocabulary.tokens([w])), None):
                raise InputError(f"this model's tokenizer cannot spell {lost!r:.200}")
            count, most = len(self.vocabulary.tokens(words)), most_tokens(self.search, spelling)
            if count > most:
                raise InputError(
                    f"the required words take {count} of this model's tokens, and a caption has "
                    f"room for {most}; raise --search.max_words"
                )
