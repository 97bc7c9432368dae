"""The ``captioning`` command line: its commands' flags. Imports no PyTorch."""

from collections.abc import Sequence
from pathlib import Path

from captioning.config import TASKS, CaptionConfig, SearchConfig
from relgraph.cli.console import JSON_FLAG, Command, CommandLine

MODEL_HELP = "a run made by `captioning train` (default: the starter); several make an ensemble"
SKIP_FLAG = {"action": "store_true", "help": "name each corrupt caption row and go on without it"}
OFFICIAL_FLAG = {
    "action": "store_true",
    "help": "run pycocoevalcap, with METEOR and SPICE (needs Java)",
}


def main(argv: Sequence[str] | None = None) -> int:
    about = "Caption or find photos, and train and score the models."
    line = CommandLine("captioning", about, _find)

    add = line.add("demo", "show a sample photo's scene graph and caption")
    add("--out", type=Path, default="demo", metavar="DIR", help="for the picture (default: demo)")

    add = line.add("caption", "caption photos, graph files or a store", SearchConfig, "search")
    add("sources", nargs="*", metavar="PHOTO|DIR", help="photos, or graph files (.json)")
    add("--photos", nargs="+", default=[], metavar="PHOTO|DIR", help="the graph files' photos")
    add("--store", type=Path, metavar="STORE", help="caption this store instead of photos")
    add("--images", type=Path, metavar="FILE", help="only this COCO file's images, by their ids")
    add("--model", action="append", default=[], metavar="RUN", help=MODEL_HELP)
    phrases = {"action": "extend", "type": lambda text: text.split(","), "default": []}
    add("--require", metavar="WORDS", help="words or phrases to say, between commas", **phrases)
    add("--about", nargs="+", default=[], metavar="NAME|NUMBER", help="write about these objects")
    add("--follow", action="store_true", help="say what the graph says; it needs no photo")
    add("--sentences", type=int, metavar="N", help="write up to N, on different parts of the graph")
    add("--mentions", action="store_true", help="give each noun phrase's box")
    add("--draw", type=Path, metavar="DIR", help="draw each photo with its graph and caption")
    add("--explain", type=Path, metavar="DIR", help="write a page of what each word attended to")
    add("--json", **JSON_FLAG)

    add = line.add("search", "find the stored photos that fit a sentence")
    add("run", metavar="RUN", help="a retrieval run, such as `--config cedar_flickr8k` trains")
    add("query", metavar="SENTENCE")
    add("--store", type=Path, required=True, metavar="STORE", help="the photos' region store")
    add("--top", type=int, default=10, metavar="N", help="how many to list (default: 10)")
    add("--json", **JSON_FLAG)

    train = line.add_train("train a captioner or a retriever, or resume it", *TASKS)

    evaluate = line.add("eval", "score a run on a split", SearchConfig, "search")
    evaluate("run", nargs="*", metavar="RUN", help=MODEL_HELP)
    evaluate("--split", choices=["train", "val", "test"], default="test", help="(default: test)")
    evaluate("--results", type=Path, metavar="FILE", help="also write COCO results JSON")
    evaluate("--steering", action="store_true", help="also measure how captions follow the graph")
    evaluate("--official", **OFFICIAL_FLAG)
    evaluate("--json", **JSON_FLAG)

    for add in (train, evaluate):
        add("--captions", metavar="PATH", help="a caption file")
        add("--photos", metavar="DIR", help="their photos; those not stored yet are extracted")
        add("--store", metavar="STORE", help="their region store")
        add("--entities", metavar="DIR", help="their phrases and boxes, as in Flickr30k Entities")
        add("--skip-corrupt", **SKIP_FLAG)

    add = line.add("score", "score a COCO results file")
    add("results", type=Path, metavar="RESULTS")
    add("--references", type=Path, required=True, metavar="PATH", help="a caption file")
    add("--skip-corrupt", **SKIP_FLAG)
    add("--official", **OFFICIAL_FLAG)
    add("--json", **JSON_FLAG)

    add = line.add("check", "test a model of your own, before training it", CaptionConfig)
    add("--config", metavar="NAME|FILE", help="a config that names its parts")

    line.allow_plugins("caption", "search", "train", "eval", "check")
    return line.run(argv)


def experiments_main(argv: Sequence[str]) -> int:
    """The command line of ``tools/experiments.py``."""
    line = CommandLine("captioning", "", _find)
    summary = "Train and score a file's variants, and compare them; see docs/experiments.md."
    add = line.add("experiments", summary)
    line.parsers["experiments"].prog = "tools/experiments.py"
    add("file", type=Path, metavar="FILE", help="the groups and variants, in YAML")
    add("--out", type=Path, required=True, metavar="DIR", help="for runs, scores and reports")
    add("--only", nargs="+", default=[], metavar="NAME", help="run these groups or variants")
    add("--seeds", type=int, metavar="N", help="run each variant's first N seeds")
    add("--split", choices=("val", "test"), default="test", help="the images to score")
    add("--report", action="store_true", help="run nothing, and report on what is finished")
    line.allow_plugins("experiments")
    return line.run(["experiments", *argv])


def _find(command: str) -> Command:
    """Import only what this command needs: ``score`` does without PyTorch."""
    if command == "score":
        from captioning.cli.scoring import run_score

        return run_score
    if command == "experiments":
        from captioning.cli.experiments import run_experiments

        return run_experiments
    if command == "check":
        from captioning.training.contract import run_check

        return run_check
    from captioning.cli import photos, retrieval, training

    commands: dict[str, Command] = {
        "demo": photos.run_demo,
        "caption": photos.run_caption,
        "search": retrieval.run_search,
        "train": training.run_train,
        "eval": training.run_eval,
    }
    return commands[command]
