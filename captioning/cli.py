"""The ``captioning`` command line."""

from collections.abc import Sequence
from pathlib import Path

from captioning.config import TASKS, SearchConfig
from relgraph.console import JSON_FLAG, CommandLine

MODEL_HELP = "a run made by `captioning train` (default: the starter); several make an ensemble"
SKIP_FLAG = {"action": "store_true", "help": "name each corrupt caption row and go on without it"}
OFFICIAL_FLAG = {
    "action": "store_true",
    "help": "run pycocoevalcap, with METEOR and SPICE (needs Java)",
}


def main(argv: Sequence[str] | None = None) -> int:
    line = CommandLine("captioning", "Caption or find photos, and train and score the models.")

    add = line.add("demo", "photos", "show a sample photo's scene graph and caption")
    add("--out", type=Path, default="demo", metavar="DIR", help="for the picture (default: demo)")

    add = line.add("caption", "photos", "caption photos, or a region store", SearchConfig, "search")
    add("photos", nargs="*", metavar="PHOTO|DIR")
    add("--store", type=Path, metavar="STORE", help="caption this store instead of photos")
    add("--images", type=Path, metavar="FILE", help="only this COCO file's images, by their ids")
    add("--model", action="append", default=[], metavar="RUN", help=MODEL_HELP)
    add("--json", **JSON_FLAG)

    add = line.add("search", "retrieval", "find the stored photos that fit a sentence")
    add("run", metavar="RUN", help="a retrieval run, such as `--config cedar_flickr8k` trains")
    add("query", metavar="SENTENCE")
    add("--store", type=Path, required=True, metavar="STORE", help="the photos' region store")
    add("--top", type=int, default=10, metavar="N", help="how many to list (default: 10)")
    add("--json", **JSON_FLAG)

    train = line.add_train("training", "train a captioner or a retriever, or resume it", *TASKS)

    evaluate = line.add("eval", "training", "score a run on a split", SearchConfig, "search")
    evaluate("run", nargs="*", metavar="RUN", help=MODEL_HELP)
    evaluate("--split", choices=["train", "val", "test"], default="test", help="(default: test)")
    evaluate("--results", type=Path, metavar="FILE", help="also write COCO results JSON")
    evaluate("--official", **OFFICIAL_FLAG)
    evaluate("--json", **JSON_FLAG)

    for add in (train, evaluate):
        add("--captions", metavar="PATH", help="a caption file")
        add("--photos", metavar="DIR", help="their photos; those not stored yet are extracted")
        add("--store", metavar="STORE", help="their region store")
        add("--skip-corrupt", **SKIP_FLAG)

    add = line.add("score", "scoring", "score a COCO results file")
    add("results", type=Path, metavar="RESULTS")
    add("--references", type=Path, required=True, metavar="PATH", help="a caption file")
    add("--skip-corrupt", **SKIP_FLAG)
    add("--official", **OFFICIAL_FLAG)
    add("--json", **JSON_FLAG)

    return line.run(argv)
