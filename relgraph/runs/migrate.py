"""Upgrading what earlier releases stored, as it is read. All other code knows only today's records.

Nothing here changes a file. It imports no PyTorch, since ``--help`` reads configs.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from relgraph.digests import content_hash, short_digest
from relgraph.files import read_json, read_text
from relgraph.language.english import INFLECTION, PREPOSITIONS
from relgraph.recipe import OWN_BOXES, SYNTHETIC

# Runs


def upgraded_config(values: dict[str, Any]) -> dict[str, Any]:
    """A run's ``config.yaml``, with what it trained with where today's default is another."""
    match values:
        case {"model": {"encoders": dict(encoders), "decoders": dict(decoders)}}:
            for table, name in (encoders, "gcn_lstm"), (decoders, "m2"):
                if table.get(name) == {}:  # built-in parts without settings were once listed
                    del table[name]
    match values:
        case {"model": {"duplex": {"enabled": True} as duplex}}:
            duplex.setdefault("context", "target")
        case {"model": {"duplex": dict(duplex)}}:
            duplex.pop("context", None)  # the default of its day, which nothing read
        case {"task": "own", "stages": dict(stages)}:
            for stage in (stage for stage in stages.values() if isinstance(stage, dict)):
                stage |= {"min_epochs": 0, "min_gain": 0.0} | stage
    return values


def position_of_version_1(read_tensor: Callable[[str], Any]) -> dict[str, Any]:
    """A checkpoint's position. Version 1 had a single stage, and saved only between epochs."""
    epoch, best, score = (
        read_tensor(f"position/{key}").item() for key in ("epoch", "best_epoch", "best_score")
    )
    return {"stage": "xe", "epoch": int(epoch), "best_epoch": int(best), "best_score": score}


def seen_record(run: Path) -> dict[str, Any]:
    """What stands in for a missing ``seen.json``. Only a captioner's or retriever's data helps."""
    data = read_json(run / "data.json") if (run / "data.json").exists() else {}
    if not isinstance(data.get("val"), list):
        return {"validation_images": None, "digests": None}
    return {"validation_images": len(data["val"]), "digests": data["train"]}


def began_without_rules(data: dict[str, Any]) -> bool:
    """Whether a relation run's ``data.json`` is from before guesses and copies were left out."""
    return bool(data) and "rules" not in data


@contextmanager
def inflecting_as_begun(data: dict[str, Any]) -> Iterator[None]:
    """Read Entities in the words that a relation run with this ``data.json`` has learnt."""
    earlier = data and data.get("rules", 1) < 2
    token = INFLECTION.set((_singular_1, _participle_1) if earlier else INFLECTION.get())
    try:
        yield
    finally:
        INFLECTION.reset(token)


def _singular_1(noun: str) -> str:
    for pattern, singular in (
        (
            r"(.*(?:ss|us|is)|(?:sun)?glasses|goggles|pants|jeans|shorts|trunks|clothes|stairs)",
            r"\1",
        ),
        (r"(.*(?:ss|sh|ch|x)|bus|cactus|mango|potato|tomato|volcano)es", r"\1"),
        (r"(beanie|brownie|collie|cookie|hoodie|smoothie)s", r"\1"),
        (r"(|wo|fire|fisher|gentle|police|snow|work)men", r"\1man"),
        (r"(cal|lea|loa|scar|shel|wol)ves", r"\1f"),
        (r"(..+)ies", r"\1y"),
    ):
        if found := re.fullmatch(pattern, noun):
            return found.expand(singular)
    irregular = {"children": "child", "people": "person", "feet": "foot", "geese": "goose"}
    irregular |= {"mice": "mouse", "teeth": "tooth", "knives": "knife"}
    return irregular.get(noun) or noun.removesuffix("s") or noun


def _participle_1(verb: str) -> str:
    irregular = {"has": "with", "have": "with", "having": "with", "held": "held", "skis": "skiing"}
    irregular |= dict.fromkeys(("lie", "lies", "lay", "lays", "laying"), "lying")
    irregular |= {"sat": "sitting", "seated": "sitting"}
    if verb in irregular or verb in PREPOSITIONS or re.search("...ed$|[aeiouy].*ing$", verb):
        return irregular.get(verb, verb)
    stem = _singular_1(verb)
    if re.fullmatch("[^aeiou]*[aeiou][^aeiouwxy]", stem):
        stem += stem[-1]
    return re.sub("(?<=[^e])e$", "", stem) + "ing"


# Terms of use, from before they were recorded


class _RelationModel(NamedTuple):
    """A shipped relation model, and the digests by which its edges and its copies are known."""

    term: str
    predicate_count: int
    predicates: str
    weights: str


_RELATION_MODELS = (
    _RelationModel(
        "relgraph's starter relation model, which makes its edges, is for non-commercial research "
        "only. It learnt from Flickr30k Entities, VRD, Visual Genome and V-COCO.",
        100,
        "007d13e522328ef9",
        "7013197810ad7f03110688783106f9112a095da89e0e58c26c1936baccef48b0",
    ),
    _RelationModel(
        "relgraph's relation model coco80, which makes its edges, is for non-commercial research "
        "only. It learnt from VRD, Visual Genome and V-COCO.",
        32,
        "4e8dc942df5463e7",
        "b8da95064fe7b12ce9c3fe75bdc76de9fc037b476897ac59341af1771a0b3fb4",
    ),
)
RELATION_TERMS = [model.term for model in _RELATION_MODELS]
_TUNED_STARTER = (
    "relgraph's starter captioner, which it is or began as, is for non-commercial research only. "
    "It learnt from Flickr8k, Flickr30k, Flickr30k Entities and COCO."
)
_TUNED_OTHER = "It was tuned from another model, whose terms apply too."


def terms_of_predicates(predicates: Sequence[str]) -> list[str]:
    """The terms of the shipped model whose list of predicates this one starts with."""
    for model in _RELATION_MODELS:
        if short_digest(list(predicates[: model.predicate_count])) == model.predicates:
            return [model.term]
    return []


def terms_of_run(run: Path) -> list[str]:
    """The terms of the shipped relation model that a run is a copy of, or of its ``init``."""
    if (run / "labels.json").exists():
        weights = content_hash(run / "weights.safetensors")
        return [model.term for model in _RELATION_MODELS if model.weights == weights]
    init = yaml.safe_load(read_text(run / "config.yaml")).get("init")
    return [_TUNED_STARTER if init == "starter" else _TUNED_OTHER] if init else []


# Graph files and shards


def upgraded_graph_record(record: dict[str, Any]) -> dict[str, Any]:
    """Give the content of an older graph file the keys of today's."""
    if (features := record.get("features")) and "xyxy" not in features:
        places = [box["xyxy"] for box in record["boxes"]]  # that the features were computed for
        record = record | {"features": {"xyxy": places} | features}
    if int(record.get("version", 2)) > 1:
        return record
    # A key that version 2 took was the user's, and is kept as `my_<key>`.
    taken = {"fingerprint", "written", "terms"}
    if not isinstance(record.get("reviewed"), bool):
        taken.add("reviewed")
    record = {f"my_{key}" if key in taken else key: value for key, value in record.items()}
    record.pop("digest", None)
    record["relations"] = [
        {"my_salience" if key == "salience" else key: value for key, value in {**row}.items()}
        for row in record["relations"]
    ]
    if {"edge_order", "classes", "predicates", "attributes"} <= record.keys():
        for key in ("boxes", "relations"):
            rows = record[key]
            record[key] = [r | {"stated": True} if _has_new_name(r, record) else r for r in rows]
    return record


def _has_new_name(row: dict[str, Any], record: dict[str, Any]) -> bool:
    """Version 1 listed every name that it wrote, so a person has typed any other."""
    if "label" not in row:
        return row.get("predicate") not in record["predicates"]
    words = row.get("attributes") or []
    words = words if isinstance(words, list) else [words]
    typed = [w for w in words if isinstance(w, str) and w.strip() and w not in record["attributes"]]
    return bool(typed) or row["label"] not in ["unknown", *record["classes"]]


def stated_in_old_shard(shard: Path, about: dict[str, Any], scores: Any) -> Any:
    """Tell which rows of a shard without ``stated`` are: those of a user's file that score 1."""
    if "recipe" in about:
        from_user = about["recipe"].get("detector") == OWN_BOXES
    else:
        from_user = "source" in about or shard.parent.name == SYNTHETIC
    return (scores == 1) & from_user


# Stores

RETIRED_LABELLERS = {
    "motifs-97aa157ba26d": "coco80",
    "motifs-836a9927f582": "the starter of an earlier release",
}
"""The relation models that no longer ship, by the names of their sets of edges."""


# Weights


def plain_head_unless_saved(decoder: Any, weights: dict[str, Any], prefix: str, *_: Any) -> None:
    """Load a language model that saved no scale or cap of its logits as it learnt: without them."""
    for name, neutral in {"logit_scale": 1.0, "soft_cap": 2.0**40}.items():
        weights.setdefault(prefix + name, decoder.soft_cap.new_tensor(neutral))
