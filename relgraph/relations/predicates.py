"""Predicates as text vectors, by which a model scores new ones and a search finds synonyms."""

from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

import torch
import torch.nn.functional as F
import yaml
from torch import Tensor

from relgraph.errors import InputError
from relgraph.files import read_text
from relgraph.language.english import PREPOSITIONS, participle, plain_name
from relgraph.regions.words import cached_vectors, file_name
from relgraph.runtime import chunks, progress

# The text encoders of OWL-ViT and SigLIP know nouns, and take "gripping" for "kicking".
ENCODER = "sentence-transformers/all-mpnet-base-v2"
REVISION = "e8c3b32edf5434bc2275fc9bab85f82640a19130"
PROMPTS = ("something {} something", "a person {} something", "{} it")
# Their mean is the origin. It is part of what the starter has learnt, so the list cannot change.
CENTRE = (
    "on, in, next to, behind, under, with, covered in, attached to, wearing, holding, riding, "
    "driving on, parked at, flying over, sitting on, lying in, standing next to, walking down, "
    "running through, jumping over, swimming in, playing with, hitting, throwing, looking at, "
    "using, talking to, eating, cutting, hugging, pulling, climbing"
)
STARTER_CONFIG = Path(__file__).parents[1] / "configs" / "starter.yaml"
MAX_PREDICATES, MAX_LETTERS = 1000, 100
MIN_SYNONYM_COSINE = 0.45
PLACE_WORDS = PREPOSITIONS | {"left", "right", "far", "away", "not", "without"}


def checked_predicates(given: Sequence[str] | str) -> tuple[str, ...]:
    """Tidy the predicates that a user asks for. One string has commas between them."""
    words = given.split(",") if isinstance(given, str) else given
    if not (isinstance(words, list | tuple) and all(isinstance(word, str) for word in words)):
        raise InputError(f'predicates must be a list, such as ["on", "riding"], not {given!r:.80}')
    words = tuple(dict.fromkeys(plain_name(word) for word in words if word.strip()))
    if not 0 < len(words) <= MAX_PREDICATES:
        raise InputError(f"there are {len(words):,} predicates; give 1 to {MAX_PREDICATES:,}")
    if len(longest := max(words, key=len)) > MAX_LETTERS:
        raise InputError(f"{longest!r:.60}: a predicate may have {MAX_LETTERS} letters at most")
    return words


def in_ing_form(predicate: str) -> str:
    """Spell a predicate as the starter's are: "sit_on" and "sits on" are "sitting on"."""
    first, *rest = predicate.replace("_", " ").split() or [predicate]
    return " ".join([participle(first), *rest])


def predicate_vectors(predicates: Sequence[str]) -> Tensor:
    """Embed predicates: unit vectors, less what any words in a predicate's place have in common."""
    keys = [*predicates, *CENTRE.split(", ")]
    cached = cached_vectors(file_name(ENCODER), keys, _embedded)
    vectors = torch.stack([cached[key] for key in keys]).float()
    return F.normalize(vectors[: len(predicates)] - vectors[len(predicates) :].mean(0))


def _embedded(predicates: list[str]) -> Iterator[tuple[str, Tensor]]:
    from relgraph.regions.pretrained import load_sentence_encoder  # slow to import

    encoder, tokenizer = load_sentence_encoder(ENCODER, REVISION)
    for batch in progress(list(chunks(predicates, 32)), "embedding", "batch"):
        texts = [prompt.format(words.replace("_", " ")) for words in batch for prompt in PROMPTS]
        tokens = tokenizer(texts, padding=True, truncation=True, return_tensors="pt")
        sums = (encoder(**tokens)[0] * tokens["attention_mask"][..., None]).sum(1)
        yield from zip(
            batch, F.normalize(sums).view(len(batch), len(PROMPTS), -1).mean(1), strict=True
        )


@cache
def starter_wordings() -> dict[str, str]:
    """Map each wording of the starter's predicates to the one that it is known by."""
    listed = yaml.safe_load(read_text(STARTER_CONFIG))["labels"]["predicates"]
    return {words: name for name, others in listed.items() for words in (name, *others)}


def nearest_predicate(wanted: Sequence[str], known: Sequence[str]) -> tuple[str, str] | None:
    """Find ``wanted`` words and a ``known`` predicate that mean the same, if any do.

    Words for places are only looked up, since their vectors are nearest to their opposites'.
    """

    def meaning(words: str) -> str:
        return starter_wordings().get(words, starter_wordings().get(in_ing_form(words), words))

    if same := [(words, p) for words in wanted for p in known if meaning(words) == meaning(p)]:
        return same[0]
    wanted = [words for words in wanted if PLACE_WORDS.isdisjoint(words.split()[:1])]
    if not (wanted and (known := [p for p in known if p.strip()][:MAX_PREDICATES])):
        return None
    vectors = predicate_vectors([*map(in_ing_form, wanted), *wanted, *known])
    cosine = vectors[: 2 * len(wanted)] @ vectors[2 * len(wanted) :].T
    row, column = divmod(int(cosine.argmax()), len(known))
    return (
        (wanted[row % len(wanted)], known[column]) if cosine.max() >= MIN_SYNONYM_COSINE else None
    )
