"""Compare runs of ``examples/answer_questions.py``, which are named ``MODEL-SEED``.

python tools/compare_answers.py runs/graph-* runs/boxes-* runs/question-*
"""

import argparse
from collections import defaultdict
from pathlib import Path

import torch
from experimenting.gains import names_a_relation, print_comparison

from relgraph.files import read_json


def main(runs: list[Path]) -> None:
    scores, rows = defaultdict(list), read_json(runs[0] / "answers.json")
    for run in runs:
        answered = read_json(run / "answers.json")
        if [row["question"] for row in answered] != [row["question"] for row in rows]:
            raise SystemExit(f"{run}: answers other questions than {runs[0]}")
        scores[run.name.rpartition("-")[0]].append([row["accuracy"] for row in answered])
    print_comparison(
        {model: torch.tensor(seeds) for model, seeds in scores.items()},
        [row["file_name"] for row in rows],
        {"names a relation": [names_a_relation(row["question"]) for row in rows]},
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, nargs="+")
    main(parser.parse_args().runs)
