"""The flags that several of ``relgraph``'s commands share: their outputs, and their regions."""

from argparse import ArgumentTypeError
from pathlib import Path

from relgraph.cli.console import (
    OVERWRITE_FLAG,
    PRECISION_FLAG,
    SEVERAL,
    AddFlag,
)
from relgraph.cli.help import Options, SettingFlags, describe_settings
from relgraph.io.class_lists import names_to_look_for
from relgraph.io.export import FORMATS
from relgraph.recipe import FEATURE_KEYS
from relgraph.regions.config import DEFAULT_PRESET, RegionConfig, matching_recipe


def add_output(add: AddFlag, formats: str, top: str) -> None:
    add("--out", default="graphs", metavar="DIR", help="for the files (default: graphs)")
    add("--overwrite", **OVERWRITE_FLAG)
    about = f"any of {', '.join(FORMATS)} (default: {formats})"
    choices = {"type": str.lower, "choices": FORMATS}
    add("--format", dest="formats", **choices, **SEVERAL, metavar="FORMAT", help=about)
    add(
        "--top",
        type=count_or_all,
        metavar="N|all",
        help=f"relations to show, and to export as triplets (default: {top})",
    )
    about = "show no relation that scores less (default: only likely ones)"
    add("--min-score", type=float, metavar="SCORE", help=about)


def add_regions(add: AddFlag) -> None:
    about = "look for these names only; deck=skateboard looks for the second, and says the first"
    add("--names", metavar="A,B,C|FILE", help=about)
    add("--rename", action="append", metavar="OLD=NEW", help="call what is found by another name")
    add(
        "--without",
        action="append",
        metavar="A,B,C",
        help="leave out what is found with these names",
    )
    add("--boxes", **SEVERAL, metavar="PATH", help="your own boxes: box, graph or relation files")
    add("--precision", **PRECISION_FLAG)


def count_or_all(given: str | int | None) -> int | None:
    """Parse ``N`` or ``all``. The parser checks its result with it again."""
    if given in ("all", None):
        return None
    if not str(given).isdecimal():
        raise ArgumentTypeError(f"must be 0 or more, or all, not {given}")
    return int(str(given))


def region_flags(features: bool) -> SettingFlags:
    without = () if features else FEATURE_KEYS

    def describe(given: Options) -> list[str]:
        config, opened = region_config(given), None
        title = f"settings, which come from a preset, by default `{DEFAULT_PRESET}`"
        if features and "out" in given and (store := Path(given["out"])).is_dir():
            from relgraph.io.store import stored_recipe  # it imports PyTorch

            if (stored := stored_recipe(store)).detector:
                title, opened = f"settings, as {store} has them", stored
        elif model := given.get("model"):
            from relgraph.relations.model import RelationModel  # likewise

            title = f"settings, for {model}"
            config = RelationModel.load(model).detector_settings(config)
        in_use = config.filled(opened, features=features)
        return [describe_settings(title, in_use, "regions", without)]

    return SettingFlags([RegionConfig], "regions", describe, without)


def matching_flags() -> SettingFlags:
    without = ("preset", *FEATURE_KEYS)

    def describe(given: Options) -> list[str]:
        in_use = RegionConfig.from_recipe(matching_recipe(given.get("regions")))
        return [describe_settings("settings of `--classes detector`", in_use, "regions", without)]

    return SettingFlags([RegionConfig], "regions", describe, without)


def region_config(given: Options) -> RegionConfig:
    names = names_to_look_for(given["names"]) if "names" in given else None
    mends, boxes = joined_mends(given), given.get("boxes")
    return RegionConfig.parse(given.get("regions"), names=names, boxes=boxes, **mends)


def joined_mends(given: Options) -> Options:
    """Join the lists of a ``--rename`` or ``--without`` that is repeated."""
    return {key: ",".join(given[key]) for key in ("rename", "without") if key in given}
