"""Train the starter relation model, on the boxes that the starter object models find.

    python tools/train_starter_relations.py --data data --photos coco_large --cache cache --out RUN

``tools/calibrate_starter.py`` then gives the run its scores. The method is in the starter's card.
"""

import argparse
import tempfile
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from starters.candidates import CandidateReader
from starters.examples import Detected, Example, annotated, with_true_boxes, without_photos
from starters.objective import (
    PRIORS,
    Numbered,
    StarterObjective,
    Vocabulary,
    load_batch,
    numbered,
    source_offsets,
)
from starters.photos import Photo, add_data_flags, read_photos, starter_config

from relgraph.files import read_json, write_json
from relgraph.io.annotations import AnnotatedImage
from relgraph.language.names import default_names
from relgraph.nn.open_motifs import EVIDENCE
from relgraph.regions.naming import Namer
from relgraph.relations.annotations import image_digests
from relgraph.relations.config import PredictConfig, RelationConfig
from relgraph.relations.model import word_vectors
from relgraph.relations.open_model import OpenRelationModel
from relgraph.runs.folder import Run, record_seen
from relgraph.runtime import chunks, progress
from relgraph.training.loop import fit
from relgraph.training.stage import Stage

PREDICT = PredictConfig(threshold=0.5, min_salience=0.05, balance=0.35, any_object=True)
STAGE: dict[str, Any] = {"batch_size": 96, "negatives": 12, "blind_rate": 0.1, "weight_decay": 0.1}
STAGE |= {"background_weight": 0.7}


def photo_examples(photos: Sequence[Photo], reader: CandidateReader) -> list[Example]:
    namer, examples = Namer.load(), []
    for photo in progress(photos, "tying", "photo"):
        if len((detected := Detected(photo, reader, namer)).label) > 1:
            examples.append(detected.labelled())
        examples += with_true_boxes(photo, reader)
    return examples


def read_examples(options: argparse.Namespace) -> tuple[list[Example], list[Example], set[str]]:
    """Return the training and validation examples, and the training images' digests."""
    files = [options.data / "coco_large" / f"instances_{split}.json" for split in ("val", "test")]
    files += [
        options.data / "coco/captions_test.json",
        options.data / "coco_more/captions_val.json",
    ]
    photos = read_photos(options, "train")
    names = [image["file_name"] for file in files for image in read_json(file)["images"]]
    names += [photo.path.name for photo in photos if "vcoco" in photo.labelled]
    with tempfile.TemporaryDirectory() as folder:
        write_json(left_out := Path(folder, "left_out.json"), names)
        images = list(without_photos(options.data, left_out))
    reader = CandidateReader(options.cache)
    train = photo_examples(photos, reader) + [annotated(*pair) for pair in images]
    seen = [image for _, image in images]
    seen += [AnnotatedImage(photo.path.stem, file_name=photo.path.name) for photo in photos]
    digests = {digest for image in seen for digest in image_digests(image, None)}
    print(f"{len(photos)} photos, and {len(images)} images without one")
    return train, photo_examples(read_photos(options, "val"), reader), digests


def baseline_counts(examples: Sequence[Numbered], predicates: int) -> list[list[int]]:
    """Count triples as ``Frequencies`` does, for the pairs of classes that are related twice."""
    counts = defaultdict[tuple[int, int], Counter[int]](Counter)
    for example in examples:
        classes = list(map(tuple, example.label[example.pairs[:, :2].astype(int)].tolist()))
        said = {(pair, p) for pair, p in example.said[:, :2].astype(int).tolist() if p < predicates}
        unrelated = set(range(len(classes))) - {pair for pair, _ in said}
        for pair, predicate in (*said, *((pair, predicates) for pair in unrelated)):
            counts[classes[pair]][predicate] += 1
    kept = (item for item in sorted(counts.items()) if item[1].total() - item[1][predicates] > 1)
    return [[*pair, *item] for pair, row in kept for item in sorted(row.items())]


def train(
    config: RelationConfig,
    examples: Sequence[Example],
    val_examples: Sequence[Example],
    digests: set[str],
    out: Path,
    left_out: Sequence[str] = (),
) -> None:
    words = Vocabulary(examples, left_out)
    config.labels.predicates = {p: (config.labels.predicates or {})[p] for p in words.listed}
    others = sorted({name for example in (*examples, *val_examples) for name in example.names})
    classes = {name: n for n, name in enumerate(dict.fromkeys([*default_names().names, *others]))}
    rows, val_rows = (
        [numbered(e, classes, words.numbers) for e in part] for part in (examples, val_examples)
    )
    vectors, x = (
        word_vectors(list(classes)),
        torch.cat([e.x for e in examples[::8] if e.x is not None]),
    )
    listed = len(words.listed)
    print(f"{len(rows)} examples; {len(words.words)} predicates, of which {listed} are listed")
    with Run.begin(out, config) as run:
        record_seen(run, digests, len(val_rows))
        labels = {"classes": list(classes), "predicates": words.listed, "joint_regions": True}
        labels |= {"counts": baseline_counts(rows, listed), "feature_channels": x.size(1)}
        labels |= {"word_channels": vectors.size(1), "predicate_channels": words.vectors.size(1)}
        run.record("labels", labels)
        torch.manual_seed(config.seed)
        network = OpenRelationModel(run, config).network
        network.words.copy_(vectors)
        network.standardise_by(x)
        network.predicate_vectors.copy_(words.vectors[:listed])
        usual = words.counts[[PRIORS.index("captions"), PRIORS.index("vcoco")], :listed].sum(0)
        network.log_prior.copy_(F.normalize(usual + 1, p=1, dim=0).log())
        for row, name in enumerate(("holds", "related")):  # until it is calibrated
            network.calibration[row, EVIDENCE.index(name)] = 1
        objective = StarterObjective(network, words, config.xe, source_offsets(rows))

        def validate() -> dict[str, float]:
            torch.manual_seed(0)
            load = partial(load_batch, val_rows, config.xe.negatives)
            parts = [objective.eval()(load(part)) for part in chunks(range(len(val_rows)), 128)]
            scores = {
                name: sum(float(p[name].total) for p in parts)
                / sum(float(p[name].count) for p in parts)
                for name in parts[0]
            }
            return scores | {"loss": sum(parts[0][name].weight * scores[name] for name in scores)}

        load = partial(load_batch, rows, config.xe.negatives)
        fit(
            [Stage("xe", config.xe, network, objective, len(rows), load, validate)],
            run,
            config.seed,
            config.runtime,
        )


def recipe(epochs: int, precision: str) -> RelationConfig:
    config = starter_config()
    config.predict, config.xe = PREDICT, replace(config.xe, epochs=epochs, **STAGE)
    config.runtime = replace(config.runtime, precision=precision)  # type: ignore[arg-type]
    return config


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    add_data_flags(parser)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--without", nargs="+", default=[], help="predicates to leave out")
    options = parser.parse_args()
    train(
        recipe(options.epochs, options.precision),
        *read_examples(options),
        options.out,
        options.without,
    )
