"""Sentences and their words as vectors, for models that read a scene graph with a text in mind."""

import re
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from relgraph.errors import InputError
from relgraph.regions import words
from relgraph.regions.config import OWL_VIT

CHANNELS = 512
MAX_WORDS = 200  # of one text
CACHE_FILES = 32  # a new text rewrites one of them, and not the whole cache
_WORD = re.compile(r"\w+")
_in_memory: dict[Path, dict[str, Tensor]] = defaultdict(dict)  # by cache folder


class TextVectors(NamedTuple):
    """What :func:`embed_text` returns: unit vectors in fp32, on the CPU."""

    sentences: Tensor
    """``[texts, 512]``."""
    words: Tensor
    """``[texts, most words, 512]``, padded with zeros. Each word is read without the others."""
    mask: Tensor
    """``[texts, most words]``: true for a word, and false for padding."""


def embed_text(texts: str | Sequence[str]) -> TextVectors:
    """Embed sentences and their words with the detector's text encoder, OWL-ViT's.

    Letter case and punctuation are ignored. A sentence's vector is that of its first 14 tokens;
    the words' vectors cover all of it. Vectors are cached in memory and on disk, so the encoder
    loads only for a new text. It is quickest to embed all of a data set's texts in one call first.

    Args:
        texts: Sentences, phrases or names, of 1 to 200 words each. One string counts as a list
            of one.
    """
    split = list(map(words_of, [texts] if isinstance(texts, str) else texts))
    if not split:
        raise InputError("embed_text needs at least one text")
    lengths = torch.tensor(list(map(len, split)))
    vectors = text_vectors([*map(" ".join, split), *(word for text in split for word in text)])
    each = pad_sequence(list(vectors[len(split) :].split(lengths.tolist())), batch_first=True)
    mask = torch.arange(each.size(1)) < lengths[:, None]
    return TextVectors(vectors[: len(split)].clone(), each, mask)


def words_of(text: str) -> list[str]:
    """Split a text into lower-case words, and refuse one with none or too many."""
    if not isinstance(text, str):
        raise InputError(f"a text must be a string, not {text!r:.60}")
    if not 0 < len(found := _WORD.findall(text.lower())) <= MAX_WORDS:
        raise InputError(f"{text!r:.60} has {len(found):,} words; give 1 to {MAX_WORDS}")
    return found


def text_vectors(texts: Sequence[str]) -> Tensor:
    """Return a unit vector for each text, just as it is written."""
    known = _in_memory[words.cache_folder()]
    by_file = defaultdict(list)
    for text in dict.fromkeys(text for text in texts if text not in known):
        by_file[zlib.crc32(text.encode(errors="replace")) % CACHE_FILES].append(text)
    for number, new in by_file.items():
        with torch.autocast("cpu", enabled=False):  # as in a stage's validation
            cached = words.cached_vectors(f"texts/{number:02}.safetensors", new, _embedded)
        known |= {text: cached[text].float() for text in new}
    return torch.stack([known[text] for text in texts])


def _embedded(texts: list[str]) -> Iterator[tuple[str, Tensor]]:
    texts = sorted(texts, key=len)  # so that a batch has little padding
    vectors = words.embed_texts(OWL_VIT, texts, words.SHIPPED_REVISIONS[OWL_VIT])
    yield from zip(texts, F.normalize(vectors), strict=True)
