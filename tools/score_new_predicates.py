"""Compare a starter run with one that was trained ``--without`` some of its predicates.

    python tools/score_new_predicates.py RUN RUN_WITHOUT DATA_FLAGS

Both choose among all of the first one's predicates, for the annotated pairs of true boxes in the
cached photos of Entities and V-COCO. So the second has only the missing words' text vectors.
"""

import argparse
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import torch
from starters.candidates import CandidateReader
from starters.examples import SCENE, Example, with_true_boxes
from starters.photos import add_data_flags, read_photos
from torch_geometric.data import Batch, Data

from relgraph.relations.model import RelationModel
from relgraph.runtime import chunks


def recalls(model: RelationModel, examples: Sequence[Example]) -> dict[str, tuple[int, int]]:
    """Count, for each predicate, the pairs that are given it rightly, and all that have it."""
    hits, uses = Counter[str](), Counter[str]()
    for batch in chunks(examples, 64):
        images, said = [], []
        for example in batch:
            assert example.scene is not None
            triples = list(dict.fromkeys(triple for triple, _ in example.said))
            label = torch.tensor(list(map(model.label_map.class_number, example.names)))
            pairs = torch.tensor([(s, o) for s, _, o in triples]).T
            image = Data(
                example.x, pairs, label=label, xyxy=example.xyxy, scene=example.scene[None]
            )
            images.append(image.update({"scene_xyxy": SCENE[None]}))
            said += [predicate for _, predicate, _ in triples]
        chosen = model.predict(Batch.from_data_list(images)).predicate.tolist()
        uses.update(said)
        hits.update(p for p, n in zip(said, chosen, strict=True) if p == model.predicates[n])
    return {predicate: (hits[predicate], count) for predicate, count in uses.most_common()}


def main(options: argparse.Namespace) -> None:
    reader = CandidateReader(options.cache)
    examples = [e for p in read_photos(options, options.split) for e in with_true_boxes(p, reader)]
    whole, without = map(RelationModel.load, options.runs)
    scores = recalls(whole, examples), recalls(without.with_predicates(whole.predicates), examples)
    for predicate in (p for p in whole.predicates if p not in without.predicates):
        (before, count), (after, _) = (score[predicate] for score in scores)
        print(f"{predicate:20} {count:5} {100 * before / count:6.1f} {100 * after / count:6.1f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, nargs=2)
    add_data_flags(parser)
    parser.add_argument("--split", choices=("val", "test"), default="test")
    main(parser.parse_args())
