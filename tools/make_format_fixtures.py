"""Write the tiny files that every later release must open, with what this one makes of them.

    python tools/make_format_fixtures.py tests/fixtures/formats/SYNTHETIC

Run it into a new folder whenever a format changes. The older folders are never made again.
"""

import contextlib
import io
import json
import shutil
import signal
import sys
import tempfile
from collections.abc import Callable, Sequence
from itertools import count
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch_geometric.data import HeteroData

import captioning.cli
import relgraph.cli
from captioning.data.synthetic import synthetic_set
from relgraph.files import read_json, write_json
from relgraph.graph import set_attributes
from relgraph.io.fingerprint import fingerprint
from relgraph.io.shards import write_edges
from relgraph.io.store import add_shard, edges_path, list_shards
from relgraph.recipe import SYNTHETIC

CAPTIONER = ["--config=synthetic", "--data=[{synthetic: 44}]", "--model.width=8"]
CAPTIONER += ["--model.heads=2", "--model.feedforward=8", "--xe.batch_size=2", "--xe.lr=0.02"]
MOTIFS = ["--config=motifs", "--model.width=4", "--model.dropout=0", "--xe.batch_size=4"]
MOTIFS += ["--xe.unknown_rate=0", "--xe.jitter=0", "--xe.lr=0.05"]


def printed(main: Callable[[Sequence[str]], int], *arguments: object) -> Any:
    with contextlib.redirect_stdout(io.StringIO()) as text:
        assert main([*map(str, arguments), "--json"]) == 0
    return json.loads(text.getvalue())


def stopped_run(
    main: Callable[[Sequence[str]], int], flags: list[str], out: Path, stop_after: int
) -> list[Any]:
    """Leave a run that Ctrl-C stopped in epoch 4, and return each epoch's losses if unbroken."""
    command, steps = ["train", *flags, "--xe.epochs=5"], count(1)
    with tempfile.TemporaryDirectory() as scratch:
        assert main([*command, f"--out={scratch}"]) == 0
        log = Path(scratch, "log.jsonl").read_text().splitlines()

    def interrupt(*_: object) -> None:
        if next(steps) == stop_after:
            signal.raise_signal(signal.SIGINT)

    with register_optimizer_step_post_hook(interrupt):
        assert main([*command, f"--out={out}"]) == 130
    (out / ".lock").unlink(missing_ok=True)
    return [json.loads(line)["loss"] for line in log]


def write_relations(path: Path) -> None:
    """A person rides a horse that is below them, and leads one beside them."""
    horses = [[30 + n, 0, 40, 40] if n % 3 else [n, 25, 40, 40] for n in range(22)]
    content = {
        "images": [{"id": n} for n in range(22)],
        "categories": [{"id": 0, "name": "person"}, {"id": 1, "name": "horse"}],
        "rel_categories": [{"id": 0, "name": "riding"}, {"id": 1, "name": "leading"}],
        "annotations": [
            {"id": 2 * n + kind, "image_id": n, "category_id": kind, "bbox": box}
            for n, horse in enumerate(horses)
            for kind, box in enumerate(([10 + n, 0, 20, 40], horse))
        ],
        "rel_annotations": [
            {"image_id": n, "subject_id": 2 * n, "object_id": 2 * n + 1}
            | {"predicate_id": int(n % 3 > 0)}
            for n in range(22)
        ],
    }
    path.write_text(json.dumps(content) + "\n")


def write_store(path: Path) -> relgraph.RegionStore:
    """Three synthetic scenes, of which one has attributes."""
    with tempfile.TemporaryDirectory() as scratch:
        graphs = list(synthetic_set(3, Path(scratch))[0])
    boxes = graphs[1]["box"].num_nodes
    set_attributes(graphs[1], [["young", "tall"], *[[]] * (boxes - 1)])
    add_shard(path, graphs, [""] * 3, json.loads(graphs[0].recipe))
    write_edges(edges_path(list_shards(path)[0], SYNTHETIC), graphs)
    return relgraph.RegionStore(path)


def write_graph_file(graph: HeteroData, path: Path) -> None:
    """A graph whose rows are guesses, but for its first box, with a key of the user's."""
    for kind in ("box", relgraph.EDGE):
        graph[kind].stated[:] = False
    graph["box"].stated[0], graph.fingerprint = True, fingerprint(Image.linear_gradient("L"))
    relgraph.save_graph(graph, path)
    write_json(path, read_json(path) | {"note": "mine"})


def main(folder: Path) -> None:
    folder.mkdir(parents=True)
    store = write_store(folder / "store")
    write_graph_file(store[1], folder / "graph.json")
    run, relations = folder / "captioner", folder / "relations.json"
    write_relations(relations)
    flags = [*MOTIFS, f"--relations={relations}"]
    expected = {
        "store": {
            graph.image_id: {
                f"{kind}.{key}": value.tolist()
                for kind, part in graph.to_dict().items()
                for key, value in part.items()
                if torch.is_tensor(value)
            }
            for graph in store
        },
        "captioner_losses": stopped_run(captioning.cli.main, CAPTIONER, run, stop_after=70),
        "captions": printed(
            captioning.cli.main, "caption", "--store", folder / "store", "--model", run
        ),
        "motifs_losses": stopped_run(relgraph.cli.main, flags, folder / "motifs", stop_after=17),
        "motifs_scores": printed(
            relgraph.cli.main, "eval", folder / "motifs", "--relations", relations
        ),
    }
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")
    shutil.rmtree(run / "stores")
    for picture in folder.glob("*/curves.png"):
        picture.unlink()
    config = folder / "motifs" / "config.yaml"
    config.write_text(config.read_text().replace(str(folder), "FOLDER"))


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
