"""The ``relgraph`` command: each command's flags, and what it prints.

A command imports its code when it runs, so that ``--help`` imports no PyTorch. An option that is
not given is not passed on, and so has the default of the function that does the work.
"""

from collections.abc import Sequence
from glob import escape, glob
from typing import Any

import relgraph
from relgraph.cli.console import (
    JSON_FLAG,
    OVERWRITE_FLAG,
    PRECISION_FLAG,
    SEVERAL,
    AddFlag,
    CommandLine,
    print_above_bar,
    print_json,
    report_broken,
    require_paths,
    require_runs,
)
from relgraph.cli.flags import (
    add_output,
    add_regions,
    count_or_all,
    joined_mends,
    matching_flags,
    region_config,
    region_flags,
)
from relgraph.cli.help import Options, given_config
from relgraph.errors import NOT_A_STORE, InputError, printable
from relgraph.io.class_lists import names_to_look_for, predicates_to_use
from relgraph.locating.config import LocatorConfig
from relgraph.relations.config import RelationConfig
from relgraph.runs.settings import find_config, load_task_config

MODEL_HELP = "a run of `relgraph teach` or `train`, or its hub name (default: the starter model)"
SKIP_FLAG = {"action": "store_true", "help": "name each corrupt record and go on without it"}
PREDICATES_FLAG = {"metavar": "A,B,C|FILE", "help": "relate the boxes by these words only"}
TASKS = (RelationConfig, LocatorConfig)
SPLITS = ("train", "val", "test")
STORE_FLAG = {"required": True, "metavar": "STORE", "help": "created, or brought up to date"}


def main(argv: Sequence[str] | None = None) -> int:
    return command_line().run(argv)


def command_line() -> CommandLine:
    line = CommandLine("relgraph", "Scene graphs from photos.", _check)
    _add_photo_commands(line)
    _add_store_commands(line)
    _add_relation_commands(line)
    _add_scoring_commands(line)
    line.add_export("a run of `relgraph teach` or `train`")
    line.allow_plugins("graph", "label", "train", "eval", "export")
    line.allow_device("graph", "locate", "extract", "import", "label", "teach", "train", "eval")
    return line


def _add_photo_commands(line: CommandLine) -> None:
    summary = "print, save and draw photos' scene graphs"
    example = 'photo.jpg\nholiday/ --names "kite,surfboard" --format json svg'
    regions = region_flags(features=False)
    add = line.add("graph", _graph, summary, example, regions, preload="relgraph.graph_job")
    add("photos", nargs="+", metavar="PHOTO|DIR")
    add("--model", metavar="RUN", help=MODEL_HELP)
    add_output(add, formats="json png", top="6")
    add_regions(add)
    add("--predicates", **PREDICATES_FLAG)
    add("--json", **JSON_FLAG)

    summary = "find the box that a phrase means"
    example = '"the man on the left" photo.jpg --draw out/'
    add = line.add("locate", _locate, summary, example, preload="relgraph.locating.job")
    add("text", metavar="TEXT", help="a phrase for one object, in quotes")
    add("sources", nargs="+", metavar="PHOTO|DIR|GRAPH")
    add("--photos", **SEVERAL, metavar="PHOTO|DIR", help="those of the graph files")
    about = "a run of `relgraph train --config locator`, or its hub name (default: the starter)"
    add("--model", metavar="RUN", help=about)
    add("--draw", metavar="DIR", help="save each photo there, with its best box")
    add("--overwrite", **OVERWRITE_FLAG)
    add("--precision", **PRECISION_FLAG)
    add("--json", **JSON_FLAG)

    summary = "draw or export graph files, stored graphs or annotations"
    add = line.add("draw", _draw, summary, "graphs/photo.jpg.json --photos photo.jpg --out edited")
    add("sources", nargs="+", metavar="GRAPH|STORE|ANNOTATIONS")
    add("--id", dest="ids", **SEVERAL, metavar="ID", help="images to draw, by id or file name")
    add("--photos", **SEVERAL, metavar="PHOTO|DIR", help="without these, boxes are drawn on grey")
    add_output(add, formats="png", top="all of an annotation file's, else 6")
    add("--limit", type=count_or_all, metavar="N|all", help="images, without --id (default: 20)")
    add("--edges", metavar="NAME", help="which of a store's sets of edges")
    add("--split", choices=SPLITS, help="of annotations that have splits (default: all)")


def _add_store_commands(line: CommandLine) -> None:
    summary, example = "store photos' boxes and features", "photos/ --out stores/mine"
    add = line.add("extract", _extract, summary, example, region_flags(features=True))
    add("photos", nargs="+", metavar="PHOTOS")
    add("--out", **STORE_FLAG)
    add_regions(add)

    summary, example = "store other tools' region features", "features.tsv --out stores/mine"
    add = line.add("import", "relgraph:import_features", summary, example, matching_flags())
    add("features", nargs="+", metavar="FEATURES", help="TSV, HDF5, or .npy/.npz files")
    add("--out", **STORE_FLAG)
    add("--boxes", metavar="DIR", help="a .npy per image (default: *_box beside *_att)")
    add("--sizes", **SEVERAL, metavar="FILE", help="COCO-style files that give the images' sizes")
    add("--photos", **SEVERAL, metavar="DIR", help="the photos, for their sizes and the detector")
    add(
        "--classes",
        metavar="NAMES|detector",
        help="a file that names the features' class scores, or `detector`, which takes classes "
        "from the boxes that it finds in --photos with the settings below",
    )
    add("--name", help="what to call this kind of features; a run refuses another kind")
    add("--skip-corrupt", **SKIP_FLAG)

    summary = "label a store's edges, leaving its features alone"
    add = line.add("label", _label, summary, "stores/mine")
    add("store", metavar="STORE")
    add(
        "--model",
        metavar="RUN|spatial",
        help="a run of `relgraph teach` or `train`, or `spatial` for edges from geometry alone "
        "(default: the starter model)",
    )
    add("--predicates", **PREDICATES_FLAG)
    add("--edges", **SEVERAL, metavar="PATH", help="your own edges: relation files or graph JSON")
    add("--name", help="what to call your own edges (default: own)")
    add("--skip-corrupt", **SKIP_FLAG)


def _add_relation_commands(line: CommandLine) -> None:
    summary = "learn your own names and predicates from a handful of labelled photos"
    add = line.add("teach", _teach, summary, "graphs/ --photos photos/ --out runs/mine")
    about = "the studio's folder, graph files, a relation file, or boxes alone"
    add("labels", nargs="+", metavar="LABELS", help=about)
    add("--photos", required=True, **SEVERAL, metavar="DIR", help="their photos")
    add("--out", required=True, metavar="RUN", help="created, or taught again; serves as --model")
    add("--everyday", action="store_true", help="let its graphs have everyday things too")
    add("--overwrite", action="store_true", help="replace a model that was taught from other files")
    add("--precision", **PRECISION_FLAG)
    add("--json", **JSON_FLAG)

    summary = "train a relation model or a locator, or resume it"
    example = "--config motifs --relations relations.json --out runs/mine\n"
    example += "--config locator --phrases phrases.json --photos photos/ --out runs/locator"
    add = line.add_train(_train, summary, example, *TASKS)
    add("--relations", **SEVERAL, metavar="PATH", help="relation files or folders")
    add("--skip-corrupt", "--skip_corrupt", **SKIP_FLAG)


def _add_scoring_commands(line: CommandLine) -> None:
    summary = "score a relation model beside the frequency baseline"
    example = "runs/mine --relations test.json"
    add = line.add("eval", _eval, summary, example, region_flags(features=False))
    add("model", nargs="?", metavar="RUN", help=MODEL_HELP)
    add("--relations", required=True, metavar="PATH", help="a file, or a folder's test split")
    add("--photos", metavar="DIR", help="for SGDet, and for a model trained on photos")
    add("--no-sgdet", dest="sgdet", action="store_false", help="do not run the detector on them")
    add("--balance", type=float, metavar="POWER", help="instead of the run's predict.balance")
    add("--batch-size", type=int, metavar="N", help="images at a time (default: 32)")
    _add_scoring(add)

    summary = "score anyone's scene graphs against true ones"
    example = "graphs/ --relations test.json\ncustom_prediction.json --relations VG-SGG.h5"
    add = line.add("score", _score, summary, example)
    about = (
        "graph files, a store, a relation file, or Scene-Graph-Benchmark's custom_prediction.json"
    )
    add("predictions", nargs="+", metavar="PREDICTIONS", help=about)
    add("--relations", required=True, metavar="TRUTH", help="a relation file or folder")
    add("--split", choices=SPLITS, help="of TRUTH (default: test if it has one, else all of it)")
    about = "the training triples, for zero-shot recall (default: TRUTH's train split, if any)"
    add("--train", metavar="PATH", help=about)
    add("--photos", metavar="DIR", help="for the images' sizes, where TRUTH states none")
    about = "the sides to which Scene-Graph-Benchmark resized the photos (default: 600 1000)"
    add("--resized", type=int, nargs=2, metavar="PIXELS", help=about)
    _add_scoring(add)


def _add_scoring(add: AddFlag) -> None:
    add("--exclude", metavar="FILE", help="a list of images to leave out")
    add("--k", type=int, nargs="+", default=[20, 50, 100], help="for R@K (default: 20 50 100)")
    add("--per-predicate", action="store_true", help="also print each predicate's recall")
    add("--skip-corrupt", "--skip_corrupt", **SKIP_FLAG)
    add("--json", **JSON_FLAG)


def _check(command: str, given: Options) -> None:
    require_paths(*map(given.get, ("photos", "sources", "boxes", "sizes", "relations", "labels")))
    require_paths(given.get("predictions"), given.get("train"))
    features = given.get("features", ())  # a name may stand for NAME.0, NAME.1 and so on
    require_paths([name for name in features if not glob(f"{escape(name)}.[0-9]*")])  # noqa: PTH207
    require_paths(given.get("store"), otherwise=NOT_A_STORE)
    if not (model := given.get("model") or given.get("run", "")).startswith("edges:"):
        require_runs(model, "starter", "spatial")
    if command in ("graph", "extract"):
        region_config(given)
    elif isinstance(config := given_config(TASKS, "relgraph", given), LocatorConfig):
        require_paths(config.phrases, config.photos, config.val)
    elif config:
        require_paths([source.relations for source in config.data if "relations" not in given])


def _graph(as_json: bool = False, **options: Any) -> None:
    from relgraph.graph_job import make_graphs
    from relgraph.io.graph_records import graph_record

    records: list[object] = []
    show = (lambda graph, *_: records.append(graph_record(graph))) if as_json else _print_triplets
    broken = make_graphs(show, **options | joined_mends(options))
    if as_json:
        print_json(records)
    report_broken(broken)


def _locate(as_json: bool = False, **options: Any) -> None:
    from relgraph.locating.job import described, locate_in_files

    records: list[object] = []

    def show(image_id: str, found: list[Any]) -> None:
        records.append({"image_id": image_id, "locations": [place._asdict() for place in found]})
        if not as_json:
            print_above_bar("\n  ".join([printable(image_id), *described(found)]))

    broken = locate_in_files(show, **options)
    if as_json:
        print_json(records)
    report_broken(broken)


def _train(config: str, out: str, settings: Any = None, **options: Any) -> None:
    task = load_task_config(TASKS, find_config(config, "relgraph"), settings).task
    if task == "relations":
        relgraph.train_relations(config, out, settings=settings, **options)
    elif options:
        flag = next(iter(options)).replace("_", "-")
        raise InputError(f"{config}: trains a locator, which takes --phrases and not --{flag}")
    else:
        relgraph.train_locator(config, out, settings=settings)


def _draw(**options: Any) -> None:
    from relgraph.drawing.folder import draw_graphs

    report_broken(draw_graphs(_print_triplets, **options))


def _print_triplets(graph: Any, top: int | None, min_score: float | None) -> None:
    from relgraph.selection import summarise

    lines = summarise(graph, top, min_score).lines()
    print_above_bar("\n  ".join([printable(str(graph.image_id)), *lines]))


def _extract(names: str | None = None, **options: Any) -> None:
    from relgraph.extraction import extract_share

    wanted = None if names is None else names_to_look_for(names)
    report_broken(extract_share(names=wanted, **options | joined_mends(options)))


def _label(predicates: str | None = None, **options: Any) -> None:
    relgraph.label(
        predicates=None if predicates is None else predicates_to_use(predicates), **options
    )


def _teach(as_json: bool = False, **options: Any) -> None:
    from relgraph.relations.taught_report import as_text

    report = relgraph.teach(**options)
    if as_json:
        print_json(report)
    else:
        print(as_text(report))


def _eval(
    model: str | None = None, per_predicate: bool = False, as_json: bool = False, **options: Any
) -> None:
    from relgraph.evaluation import score_tables
    from relgraph.relations.model import locate

    result = relgraph.evaluate(model=(run := locate(model)), **options)
    if as_json:
        print_json(result)
    else:
        print(*score_tables(result, run, per_predicate), sep="\n")


def _score(per_predicate: bool = False, as_json: bool = False, **options: Any) -> None:
    from relgraph.relations.score_report import score_lines

    result = relgraph.score(**options)
    if as_json:
        print_json(result)
    else:
        print(*score_lines(result, per_predicate), sep="\n")
