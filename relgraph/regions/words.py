"""Texts as vectors, by a pretrained encoder, and the cache that keeps vectors on a machine."""

import json
import logging
import os
from collections.abc import Callable, Iterable, Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from filelock import FileLock
from torch import Tensor

from relgraph.devices import announce, choose_dtype, default_device
from relgraph.digests import short_digest
from relgraph.errors import InputError, lacks_memory
from relgraph.files import expecting
from relgraph.recipe import Recipe
from relgraph.regions.config import OWL_VIT, SIGLIP
from relgraph.runs.hub import cached_revision, model_version
from relgraph.runs.tensors import open_tensors, save_tensors
from relgraph.runtime import chunks, progress, save_in_chunks

log = logging.getLogger(__name__)

STARTER = Path(__file__).parent.parent / "starter_objects"
SHIPPED_REVISIONS = {  # the commits that made the vectors in that folder
    OWL_VIT: "cbc355fb364588351c5d51c7f74465e8e7ec6f72",
    SIGLIP: "7fd15f0689c79d79e38b1c2e2e2370a7bf2761ed",
}
PROMPT = "a photo of a {}"


def name_vectors(model: str, names: Sequence[str], revision: str | None = None) -> Tensor:
    """Return a unit vector for each name. ``model`` loads only for names that are not cached.

    Without a ``revision``, the default encoders are read at the commit of their shipped vectors,
    so that new names lie among those, and mean the same to every model that has learnt from them.
    """
    revision = revision or SHIPPED_REVISIONS.get(model) or cached_revision(model)
    ships = model in SHIPPED_REVISIONS and revision == SHIPPED_REVISIONS[model]
    known = _shipped(model) if ships else {}
    others = {json.dumps([revision, name]): name for name in names if name not in known}

    def embed(new: list[str]) -> Iterable[tuple[str, Tensor]]:
        vectors = embed_texts(model, [PROMPT.format(others[key]) for key in new], revision)
        return zip(new, F.normalize(vectors), strict=True)

    if others:
        kept = cached_vectors(file_name(model), list(others), embed)
        known = known | {name: kept[key] for key, name in others.items()}
    return torch.stack([known[name] for name in names]).float()


def cached_vectors(
    file: str, keys: Sequence[str], embed: Callable[[list[str]], Iterable[tuple[str, Tensor]]]
) -> dict[str, Tensor]:
    """Read a file of the cache, to which ``embed`` adds the ``keys`` that it lacks, in fp16.

    Any number of processes may do so at once. A damaged file is made again.
    """
    cached = _read_cached(path := cache_folder() / file)

    def save(vectors: list[tuple[str, Tensor]]) -> None:
        cached.update((key, vector.half()) for key, vector in vectors)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(path.with_name(f".{path.name}.lock")):
                save_vectors(path, _read_cached(path) | cached)  # with what others have added
        except (InputError, OSError) as error:
            log.warning("cannot keep the embeddings for next time: %s", error)

    if new := [key for key in dict.fromkeys(keys) if key not in cached]:
        save_in_chunks(embed(new), save)
    return cached


def shares_space(recipe: Recipe) -> bool:
    """Whether the regions' features lie among a text encoder's vectors. Only SigLIP's do."""
    if not recipe.backbone or recipe.roi_pooled:
        return False
    from relgraph.regions.pretrained import model_config

    config = model_config(recipe.backbone, recipe.revisions.get(recipe.backbone))
    return config.model_type == "siglip"


def embed_texts(model: str, texts: Sequence[str], revision: str | None = None) -> Tensor:
    """Embed texts as SigLIP was trained: in lower case, padded to full length, and not masked.

    SigLIP 2's tokenizer leaves the lower-casing to its caller. CLIP's kind of encoder reads from
    left to right, so padding has no effect on it, and it gets no more than a batch needs.
    """
    device = default_device()
    encoder, tokenizer = _text_encoder(model, revision, device, file_name(model))
    length, rows = encoder.config.text_config.max_position_embeddings, []
    causal = encoder.config.model_type == "owlvit"
    for batch in progress(list(chunks(texts, 64 if causal else 16)), "embedding", "batch"):
        tokens = tokenizer(
            [text.lower() for text in batch],
            padding="longest" if causal else "max_length",
            padding_side="right",
            max_length=length,
            truncation=True,
            return_tensors="pt",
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
    """Name the file of a model's vectors. A model in a folder gets another when it changes."""
    if not Path(model).is_dir():
        return f"{model.replace('/', '--')}.safetensors"
    return f"{short_digest([model, model_version(model)])}.safetensors"


def save_vectors(path: Path, vectors: dict[str, Tensor]) -> None:
    table, names = torch.stack(list(vectors.values())).half().cpu(), json.dumps(list(vectors))
    save_tensors(path, {"vectors": table}, {"names": names})


def _read(path: Path, checked: bool) -> dict[str, Tensor]:
    with open_tensors(path) as file, expecting(path, "a table of vectors"):
        about, table = file.metadata(), file.get_tensor("vectors").clone()
        if checked and "checksum" not in about:
            raise InputError(f"{path}: has no checksum")
        return dict(zip(json.loads(about["names"]), table, strict=True))


def _read_cached(path: Path) -> dict[str, Tensor]:
    """Read a file of the cache, if its checksum is right. One without may be of cased text."""
    try:
        return _read(path, checked=True) if path.exists() else {}
    except (InputError, OSError, RuntimeError) as error:
        if lacks_memory(error):
            raise
        log.debug("making a file of the cache again: %s", error)
        return {}


@cache
def _shipped(model: str) -> dict[str, Tensor]:
    path = STARTER / file_name(model)
    return _read(path, checked=False) if path.is_file() else {}
