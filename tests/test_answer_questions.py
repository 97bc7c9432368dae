"""``examples/answer_questions.py``, on questions that only a graph's edges can answer."""

import argparse
import ast
import json
import random
import runpy
from pathlib import Path

import pytest
import torch

import relgraph
from relgraph.graph import set_edges
from relgraph.io.store import add_shard

EXAMPLE = Path(__file__).parents[1] / "examples" / "answer_questions.py"


def test_it_is_short_and_uses_public_names_alone():
    source = EXAMPLE.read_text("utf-8")
    assert len(source.splitlines()) <= 120
    public = {
        package.__name__: package.__all__ for package in (relgraph, relgraph.nn, relgraph.training)
    }
    used = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("relgraph"):
            used |= {(node.module, alias.name) for alias in node.names}
        elif isinstance(node, ast.Attribute) and ast.unparse(node.value) == "relgraph":
            used.add(("relgraph", node.attr))
    assert len(used) > 6 and all(name in public[module] for module, name in used)


@pytest.mark.slow
def test_it_learns_what_the_edges_say(tmp_path, random_graph):
    draw, predicates, graphs, rows = random.Random(0), ("on", "riding"), [], []
    for number in range(250):
        graph, said = random_graph(2, image_id=f"{number}.jpg"), draw.randrange(2)
        graphs.append(set_edges(graph, torch.tensor([[0], [1]]), torch.tensor([said]), predicates))
        rows.append(
            {"file_name": graph.image_id, "question": "How?", "answers": [predicates[said]] * 3}
        )
        relgraph.save_graph(graph, tmp_path / "graphs" / f"{number}.jpg.json")
    add_shard(store := tmp_path / "store", graphs, [""] * len(graphs), {"source": "made up"})
    relgraph.label(store, edges=tmp_path / "graphs")
    for split, part in {"train": rows[:150], "val": rows[150:190], "test": rows[190:]}.items():
        lost = rows[0] | {"file_name": "lost.jpg"}
        (tmp_path / f"questions_{split}.json").write_text(json.dumps([*part, lost]))

    main, accuracy = runpy.run_path(str(EXAMPLE))["main"], {}
    for sees in ("graph", "boxes", "question"):
        given = {"store": store, "questions": tmp_path, "out": tmp_path / sees}
        main(argparse.Namespace(**given, sees=sees, epochs=12, seed=0))
        answers = json.loads((tmp_path / sees / "answers.json").read_text())
        assert len(answers) == 60
        assert all(row["accuracy"] == (row["answer"] in row["answers"]) for row in answers)
        accuracy[sees] = sum(row["accuracy"] for row in answers) / 60
    assert accuracy["graph"] > 0.9 and max(accuracy["boxes"], accuracy["question"]) < 0.7
