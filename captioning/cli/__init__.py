"""The ``captioning`` command: each command's flags, and what it prints.

A command imports its code when it runs, so that ``--help`` imports no PyTorch. An option that is
not given is not passed on, and so has the default of the function that does the work.
"""

import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import captioning
from captioning.config import TASKS, CaptionConfig, SearchConfig, locate_all
from relgraph.cli.console import (
    JSON_FLAG,
    OVERWRITE_FLAG,
    PRECISION_FLAG,
    SEVERAL,
    CommandLine,
    print_above_bar,
    print_json,
    report_broken,
    require_paths,
    require_runs,
)
from relgraph.cli.help import Options, SettingFlags, config_flags, describe_settings, given_config
from relgraph.errors import NOT_A_STORE, InputError, harmless, printable
from relgraph.files import as_path
from relgraph.regions.config import SIGLIP
from relgraph.runs.hub import is_hub_name
from relgraph.runs.settings import Settings, load_task_config, override

log = logging.getLogger(__name__)

MODEL_HELP = "a run, or its name on the hub (default: the starter); several make an ensemble"
SKIP_FLAG = {"action": "store_true", "help": "name each corrupt caption row and go on without it"}
COLUMNS_FLAG = {
    "metavar": "PART=NAME,...",
    "help": "which columns hold the image, id, caption or split, as in image=photo,caption=de",
}
OFFICIAL_FLAG = {
    "action": "store_true",
    "help": "run pycocoevalcap, with METEOR and SPICE (needs Java)",
}


def main(argv: Sequence[str] | None = None) -> int:
    return command_line().run(argv)


def command_line() -> CommandLine:
    about = "Caption or find photos, and train and score the models."
    line = CommandLine("captioning", about, _check)
    search = SettingFlags([SearchConfig], "search", _describe_search)

    add = line.add("demo", _demo, "show a sample photo's scene graph and caption", "--out demo")
    add("--out", default="demo", metavar="DIR", help="for the picture (default: demo)")
    add("--overwrite", **OVERWRITE_FLAG)

    example = "holiday/\nphoto.jpg --about dog --draw out/\nphoto.jpg --model runs/mine"
    summary = "caption photos, graph files or a store"
    add = line.add("caption", _caption, summary, example, search, preload="captioning.caption_job")
    add(
        "sources", nargs="*", default=[], metavar="PHOTO|DIR", help="photos, or graph files (.json)"
    )
    add("--photos", nargs="+", metavar="PHOTO|DIR", help="the graph files' photos")
    add("--store", type=as_path, metavar="STORE", help="caption this store instead of photos")
    add("--images", type=as_path, metavar="FILE", help="only this COCO file's images, by their ids")
    add("--model", action="append", metavar="RUN", help=MODEL_HELP)
    about = "words or phrases to say, between commas"
    add("--require", action="append", metavar="WORDS", help=about)
    add("--about", nargs="+", metavar="NAME|NUMBER|PHRASE", help="write about these objects")
    add("--follow", action="store_true", help="say what the graph says; it needs no photo")
    add("--sentences", type=int, metavar="N", help="write up to N, on different parts of the graph")
    add("--mentions", action="store_true", help="give each noun phrase's box")
    add("--draw", type=as_path, metavar="DIR", help="draw each photo with its graph and caption")
    add("--explain", type=as_path, metavar="DIR", help="write a page of what each word attended to")
    add("--sidecar", choices=["txt", "xmp"], help="write each caption in a file beside its photo")
    add("--precision", **PRECISION_FLAG)
    add("--overwrite", **OVERWRITE_FLAG)
    add("--json", **JSON_FLAG)

    example = "photos/ --out graphs/\nphotos/ --out graphs/ --relation-model runs/mine"
    summary = "correct graphs in the browser, and watch the captions follow"
    add = line.add("studio", _studio, summary, example)
    add("photos", metavar="PHOTOS", help="a folder of any size, or one photo")
    add("--out", required=True, metavar="DIR", help="for each photo's graph file")
    add("--port", type=int, metavar="N", help="on 127.0.0.1 (default: a free one)")
    add("--no-browser", dest="browser", action="store_false", help="only print the address")
    add("--model", action="append", metavar="RUN", help=MODEL_HELP)
    about = "drafts the graphs (default: what Learn has taught in --out, or the captioner's own)"
    add("--relation-model", metavar="RUN", help=about)

    example = '"a dog in the snow" --photos holiday/ --sheet found.png\n'
    example += '"person riding ?" --store stores/mine'
    add = line.add("search", _search, "find photos by a sentence, or graphs by a triplet", example)
    usage = "%(prog)s [RUN] SENTENCE (--photos DIR | --store STORE) [options]"
    line.commands["search"].usage = usage
    # With `nargs="?"`, no flag could stand between these two. A lone word lands in the first.
    add("run", metavar="RUN", help="a retrieval run; none is needed").required = False
    add("query", metavar="SENTENCE", help="or a triplet, with ? for each gap").required = False
    add("--photos", **SEVERAL, metavar="PHOTO|DIR", help="extracted once, for all later queries")
    add("--store", metavar="STORE", help="search this instead; or graph files' folder")
    add("--triplet", action="store_true", help="the query is a triplet, although it has no gap")
    add("--sheet", metavar="FILE", help="save the photos found as one picture")
    add("--overwrite", **OVERWRITE_FLAG)
    add("--backbone", metavar="NAME", help=f"for --photos (default: {SIGLIP})")
    add("--top", type=int, metavar="N", help="how many to list (default: 10)")
    add("--json", **JSON_FLAG)

    example = "--config few --captions captions.csv --photos photos/ --out runs/mine"
    summary = "train a captioner or a retriever, or resume it"
    train = line.add_train(_train, summary, example, *TASKS)

    example = "runs/mine\nruns/mine --captions other.json --photos other/"
    evaluate = line.add("eval", _eval, "score a run on a split", example, search)
    evaluate("run", nargs="*", default=[], metavar="RUN", help=MODEL_HELP)
    evaluate("--split", choices=["train", "val", "test"], help="(default: test)")
    evaluate("--results", metavar="FILE", help="also write COCO results JSON")
    evaluate("--overwrite", **OVERWRITE_FLAG)
    evaluate("--steering", action="store_true", help="also measure how captions follow the graph")
    evaluate("--official", **OFFICIAL_FLAG)
    evaluate("--json", **JSON_FLAG)

    for add in (train, evaluate):
        add("--captions", metavar="PATH", help="a caption file")
        add("--photos", metavar="DIR", help="their photos; those not stored yet are extracted")
        add("--store", metavar="STORE", help="their region store")
        add("--entities", metavar="DIR", help="their phrases and boxes, as in Flickr30k Entities")
        add("--boxes", metavar="PATH", help="their true boxes, which tell invented objects")
        add("--columns", **COLUMNS_FLAG)
        add("--skip-corrupt", **SKIP_FLAG)

    example = "results.json --references captions.json"
    add = line.add("score", _score, "score a COCO results file", example, preload=None)
    add("results", metavar="RESULTS")
    add("--references", required=True, metavar="PATH", help="a caption file")
    add("--columns", **COLUMNS_FLAG)
    add("--skip-corrupt", **SKIP_FLAG)
    add("--official", **OFFICIAL_FLAG)
    add("--json", **JSON_FLAG)

    example = "--plugin examples/own_model.py --config examples/own_model.yaml"
    summary = "test a model of your own, before training it"
    settings = config_flags("captioning", CaptionConfig)
    add = line.add("check", "captioning:check_model", summary, example, settings)
    add("--config", metavar="NAME|FILE", help="a config that names its parts")

    line.add_export("a captioner's or a retriever's run")
    line.allow_plugins("caption", "studio", "search", "train", "eval", "check", "export")
    line.allow_device("demo", "caption", "studio", "search", "train", "eval")
    line.allow_device("check", default="cpu")
    return line


def _check(command: str, given: Options) -> None:
    photos, runs = given.get("photos"), _runs(given)
    if command == "search":  # a lone word is its sentence, and so may be the last of the photos
        runs, photos = given.get("query") and runs, photos and photos[:1]
    sources = given.get("sources", [])  # a graph file that is missing stops no other
    sources = [name for name in sources if not (name.lower().endswith(".json") and sources[1:])]
    require_paths(sources, photos, *map(given.get, ("images", "captions", "entities", "boxes")))
    require_paths(None if photos else given.get("store"), otherwise=NOT_A_STORE)
    require_runs(runs, "starter")
    require_runs(given.get("relation_model"), "starter")
    if "search" in given and not ("plugin" in given or any(map(is_hub_name, runs or ()))):
        _search_config(given)
    config = given_config(TASKS, "captioning", given)
    if config and command == "train" and not given.keys() & {"captions", "photos", "store"}:
        for source in config.data:
            require_paths(source.captions, source.photos)


def _runs(given: Options) -> Any:
    return given.get("model") or given.get("run")


def _search_config(given: Options) -> SearchConfig | None:
    """Return the first run's search settings with those that are given. A retriever has none."""
    config = load_task_config(TASKS, locate_all(_runs(given))[0] / "config.yaml")
    if not isinstance(config, CaptionConfig):
        return None
    return override(config.search, given.get("search"), "search")


def _describe_search(given: Options) -> list[str]:
    title = f"settings, as {(_runs(given) or ['the starter'])[0]} has them"
    config = _search_config(given)
    return [describe_settings(title, config, "search")] if config else []


def _demo(out: str, overwrite: bool = False) -> None:
    from captioning.caption_job import caption_demo
    from relgraph.selection import TOP, summarise

    graph, caption = caption_demo(picture := Path(out, "demo.png"), overwrite)
    print("\n  ".join(["Scene graph", *summarise(graph, TOP).lines()]))
    print(f"Caption\n  {caption}\nPicture\n  {harmless(str(picture))}")
    print("Now try your own: `captioning caption PHOTO` and `relgraph graph PHOTO`.")


def _caption(require: Sequence[str] = (), as_json: bool = False, **options: Any) -> None:
    from captioning.caption_job import caption_sources

    results: list[dict[str, Any]] = []
    show = results.append if as_json else _print_caption
    broken = caption_sources(show, require=",".join(require), **options)
    if as_json:
        print_json(results)
    report_broken(broken)


def _print_caption(result: dict[str, Any]) -> None:
    for row in result.get("candidates", [result]):
        score = f"\t{row['score']:.3f}" if "score" in row else ""
        print_above_bar(f"{harmless(str(result['image_id']))}\t{harmless(row['caption'])}{score}")
    for mention in result.get("mentions", ()):
        numbers, xyxy = ", ".join(map(str, [mention["box"], *mention["others"]])), mention["xyxy"]
        place = f"box {numbers}\t{[round(side) for side in xyxy]}" if xyxy else "no box"
        print_above_bar(f"\t{harmless(mention['words'])}\t{place}")


def _studio(out: str, **options: Any) -> None:
    with captioning.open_studio(out=out, **options) as studio, suppress(KeyboardInterrupt):
        print(studio.url, flush=True)
        log.info("the studio is at that address, and saves to %s; Ctrl-C stops it", out)
        studio.wait()


def _search(
    run: str | None = None, query: str | None = None, as_json: bool = False, **options: Any
) -> None:
    exists = os.path.exists  # Path's own fails on a long sentence
    photos = options.get("photos", [])
    if query is None and photos[1:] and not exists(photos[-1]) and (not run or exists(run)):
        query = photos.pop()  # it came after `--photos`, which takes any number of words
    elif query is None:
        run, query = None, run
    if query is None or (not run and exists(f"{query}/run.json")):
        raise InputError("give a sentence to search by")
    matches = captioning.search_photos(query, run=run, **options)
    if as_json:
        print_json([match._asdict() for match in matches])
    else:
        for match in matches:
            cells = str(match.image_id), f"{match.score:.3f}", ", ".join(match.concepts)
            print("\t".join(map(printable, cells)).rstrip())
    if not matches:
        log.info("no graph has such a relation")
    elif "sheet" in options:
        log.info("wrote %s", options["sheet"])


def _train(config: str, out: str, settings: Settings = None, **data: Any) -> None:
    from captioning.data.sets import given_set
    from captioning.training.prepare import training_config
    from captioning.training.retriever import train_cedar
    from captioning.training.train import train

    chosen = training_config(TASKS, config, Path(out), settings, given_set(**data))
    (train_cedar if chosen.task == "retrieval" else train)(chosen, Path(out))


def _eval(as_json: bool = False, **options: Any) -> None:
    if report := captioning.evaluate(**options):  # under torchrun, only the first process has one
        _print_report(report, as_json)


def _score(as_json: bool = False, **options: Any) -> None:
    _print_report(captioning.score(**options), as_json)


def _print_report(report: Any, as_json: bool) -> None:
    if as_json:
        print_json(report)
    else:
        print(report.table())
