"""Texts as vectors, by a pretrained encoder, and the cache that keeps vectors on a machine."""

import hashlib
import json
import logging
import os
import time
from collections.abc import Callable, Iterable, Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import yaml
from torch import Tensor

from relgraph.devices import announce, choose_dtype, default_device
from relgraph.errors import InputError
from relgraph.files import expecting, read_text
from relgraph.recipe import Recipe
from relgraph.runtime import chunks, progress
from relgraph.training.interrupts import saving
from relgraph.training.run import open_tensors, save_tensors

log = logging.getLogger(__name__)

STARTER = Path(__file__).parent.parent / "starter_objects"
PROMPT = "a photo of a {}"
SAVE_SECONDS = 120  # the most work that is lost if embedding is killed


class NameList(NamedTuple):
    names: tuple[str, ...]
    kinds: tuple[str, ...]
    """Each name's: people, animals, clothing, parts, scenery or things."""
    numbers: dict[str, int]
    """The place of each name, and of each other word for it."""


@cache
def default_names() -> NameList:
    listed = yaml.safe_load(read_text(STARTER / "names.yaml"))
    rows = [(entry.split("/"), kind) for kind, entries in listed.items() for entry in entries]
    return NameList(
        tuple(words[0] for words, _ in rows),
        tuple(kind for _, kind in rows),
        {word: number for number, (words, _) in enumerate(rows) for word in words},
    )


def name_vectors(model: str, names: Sequence[str]) -> Tensor:
    """A unit vector for each name. ``model`` is loaded only for names that were never embedded."""

    def embed(new: list[str]) -> Iterable[tuple[str, Tensor]]:
        vectors = F.normalize(embed_texts(model, [PROMPT.format(name) for name in new]))
        return zip(new, vectors, strict=True)

    known = _shipped(STARTER / file_name(model))
    if others := [name for name in names if name not in known]:
        known = kept_vectors(file_name(model), others, embed) | known
    return torch.stack([known[name] for name in names]).float()


def kept_vectors(
    file: str, keys: Sequence[str], embed: Callable[[list[str]], Iterable[tuple[str, Tensor]]]
) -> dict[str, Tensor]:
    """Read a file of the cache, to which ``embed`` adds the ``keys`` that it lacks, in fp16."""
    kept = _read(cache_folder() / file)
    new = [key for key in dict.fromkeys(keys) if key not in kept]
    saved, saved_at = len(kept), time.monotonic()

    def save() -> None:
        try:
            if len(kept) > saved:
                save_vectors(cache_folder() / file, kept)
        except InputError as error:
            log.warning("cannot keep the embeddings for next time: %s", error)

    with saving(save) as signals:
        for key, vector in embed(new) if new else ():
            kept[key] = vector.half()
            if signals:
                break
            if time.monotonic() - saved_at > SAVE_SECONDS:
                save()
                saved, saved_at = len(kept), time.monotonic()
    return kept


def shares_space(recipe: Recipe) -> bool:
    """Whether the regions' features lie among a text encoder's vectors. Only SigLIP's do."""
    if not recipe.backbone or recipe.roi_pooled:
        return False
    from relgraph.regions.pretrained import model_config

    return model_config(recipe.backbone).model_type == "siglip"


def embed_texts(model: str, texts: Sequence[str], revision: str | None = None) -> Tensor:
    """Texts are padded to full length and not masked, as in SigLIP's own training.

    CLIP's kind of encoder reads from left to right, so the padding has no effect on it.
    """
    device = default_device()
    encoder, tokenizer = _text_encoder(model, revision, device, file_name(model))
    length, rows = encoder.config.text_config.max_position_embeddings, []
    for batch in progress(list(chunks(texts, 16)), "embedding", "batch"):
        tokens = tokenizer(
            batch, padding="max_length", max_length=length, truncation=True, return_tensors="pt"
        )
        output = encoder.get_text_features(input_ids=tokens["input_ids"].to(device))
        rows.append(output.pooler_output.float().cpu())
    return torch.cat(rows)


@lru_cache(maxsize=1)
def _text_encoder(
    model: str, revision: str | None, device: torch.device, _stamp: str
) -> tuple[Any, Any]:
    from relgraph.regions.pretrained import load_text_encoder

    encoder, tokenizer = load_text_encoder(model, revision)
    announce("embedding words", device, dtype := choose_dtype("auto", device))
    return encoder.to(device, dtype), tokenizer


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "relgraph"


def file_name(model: str) -> str:
    """A model in a folder gets another file when its weights change."""
    if not Path(model).is_dir():
        return f"{model.replace('/', '--')}.safetensors"
    stamps = [file.stat().st_mtime_ns for file in sorted(Path(model).glob("*.safetensors"))]
    return f"{hashlib.sha256(repr([model, stamps]).encode()).hexdigest()[:16]}.safetensors"


def save_vectors(path: Path, vectors: dict[str, Tensor]) -> None:
    table = torch.stack(list(vectors.values())).half()
    save_tensors(path, {"vectors": table}, {"names": json.dumps(list(vectors))})


def _read(path: Path) -> dict[str, Tensor]:
    if not path.is_file():
        return {}
    with open_tensors(path) as file, expecting(path, "a table of vectors"):
        names, vectors = json.loads(file.metadata()["names"]), file.get_tensor("vectors").clone()
        return dict(zip(names, vectors, strict=True))


_shipped = cache(_read)
