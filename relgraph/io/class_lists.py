"""A data set's own list of classes: Ultralytics' YAML, darknet's files, JSON and label maps."""

import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml

from relgraph.errors import InputError
from relgraph.files import expecting, read_json, read_text
from relgraph.io.folders import absolute

YAML = (".yaml", ".yml")
_TASKS = ("detect", "segment", "obb", "pose")
_SOURCES = ("train", "val", "valid", "test")


@dataclass
class ClassList:
    file: Path
    names: dict[str, str]
    """By their numbers, as text. It is empty for a config that has none."""
    sources: list[str] = field(default_factory=list)
    """The folders and lists of photos that a config is about."""
    task: str | None = None
    """Ultralytics' word for what the labels hold."""
    key_points: int = 0
    """How many numbers an object's key points take."""
    bare: bool = False
    """Whether it is a YAML list without the key ``names``, which may list anything."""


def read_class_list(file: Path) -> ClassList:
    """Read a file by its suffix. Any other than a config has the name of class n on line n + 1."""
    suffix = file.suffix.lower()
    with expecting(file, "a list of class names"):
        if suffix in YAML:
            return _read_yaml(file)
        if suffix == ".json":
            return ClassList(file, _numbered(_in_json(read_json(file))))
        if suffix == ".data":
            return _read_darknet(file)
        if suffix == ".pbtxt":
            return ClassList(file, _read_label_map(read_text(file)))
    return _read_lines(file)


def resolved(path: str, config: Path) -> Path | None:
    """Find a config's path, which is from wherever the training was run, by its longest ending."""
    parts = Path(path.replace("\\", "/")).parts
    folder = absolute(config).parent
    tries = (folder.joinpath(*parts[start:]) for start in range(len(parts)))
    return next((absolute(each) for each in tries if os.path.exists(each)), None)  # noqa: PTH110


def _read_lines(file: Path) -> ClassList:
    """A blank line keeps its number. labelImg, which writes classes.txt, skips those at the top."""
    text = read_text(file)
    lines = [
        line.strip() for line in (text if file.suffix == ".names" else text.strip()).split("\n")
    ]
    names = {str(number): name for number, name in enumerate(lines) if name}
    stated = [re.fullmatch(r"(\d+)[\s:,]+(\S.*)", name) for name in names.values()]
    if all(match and int(match[1]) == number for number, match in enumerate(stated)):
        bare = {match[1]: match[2] for match in stated if match}
        if len(set(bare.values())) == len(bare):  # `0: valve`, but not `0 stars` and `1 stars`
            names = bare
    return ClassList(file, names)


def _read_yaml(file: Path) -> ClassList:
    try:  # as text, or the class `no` would be False
        content = yaml.load(read_text(file), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{file}: not valid YAML: {' '.join(str(error).split())}") from error
    if not isinstance(content, dict):
        return ClassList(file, _numbered(content or []), bare=True)
    names = content.get("names", {})
    sources = [content[key] for key in _SOURCES if content.get(key)]
    paths = [path for each in sources for path in (each if isinstance(each, list) else [each])]
    return ClassList(
        file,
        _named_file(names, file).names if isinstance(names, str) else _numbered(names),
        [f"{content.get('path') or '.'}/{path}" for path in paths],
        content["task"] if content.get("task") in _TASKS else None,
        math.prod(map(int, content.get("kpt_shape", [0]))),
    )


def _read_darknet(file: Path) -> ClassList:
    """``obj.data`` has lines of ``key = value``, and ``names`` is the path of the list."""
    options = dict(re.findall(r"^\s*(\w+)\s*=[ \t]*(.*?)\s*$", read_text(file), re.MULTILINE))
    listed = _named_file(options["names"], file)
    return replace(listed, file=file, sources=[options[k] for k in _SOURCES if k in options])


def _named_file(path: str, config: Path) -> ClassList:
    if not (file := resolved(path, config)):
        raise InputError(f"{config}: its names are in {path!r:.100}, which is not there")
    return _read_lines(file)


def _read_label_map(text: str) -> dict[str, str]:
    """TensorFlow's ``item { id: 1 name: "valve" }``, where ``display_name`` is the readable one."""
    names = {}
    text = re.sub(r"^\s*#.*|\bkeypoints\s*:?\s*\{[^}]*\}", "", text, flags=re.MULTILINE)
    for item in re.findall(r"\bitem\s*:?\s*\{([^}]*)\}", text):
        pairs = re.findall(r"""(\w+)\s*:\s*("(?:\\.|[^"])*"|'(?:\\.|[^'])*'|\d+)""", item)
        values = {key: v if v.isdecimal() else v[1:-1].replace("\\'", "'") for key, v in pairs}
        names[values["id"]] = values.get("display_name") or values["name"]
    return names


def _in_json(content: Any) -> Any:
    """The names in a COCO file, Label Studio's notes, a model's config, or on their own."""
    if isinstance(content, dict):
        keys = ("categories", "names", "classes", "id2label")
        content = next((content[key] for key in keys if key in content), content)
    if isinstance(content, list) and content and all(isinstance(row, dict) for row in content):
        return {row.get("id", number): row["name"] for number, row in enumerate(content)}
    if isinstance(content, dict) and all(type(value) is int for value in content.values()):
        return {number: name for name, number in content.items()}
    return content


def _numbered(names: object) -> dict[str, str]:
    if not isinstance(names, list | Mapping):
        raise ValueError(f"found {names!r:.60}, not a list of names or a map from numbers to names")
    pairs = list(names.items() if isinstance(names, Mapping) else enumerate(names))
    for key, name in pairs:
        if not (str(key).isdecimal() and isinstance(name, str)):
            raise ValueError(f"found {key}: {name!r:.60}, not a number and its name")
    return {str(int(key)): name.strip() for key, name in pairs if name.strip()}
