"""Lists of class names: Ultralytics' YAML, darknet's files, JSON, label maps and typed text."""

import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import yaml

from relgraph.errors import InputError
from relgraph.files import expecting, read_json, read_text
from relgraph.io.folder_names import absolute
from relgraph.io.reading import typed_rows

YAML = (".yaml", ".yml")
_TASKS = ("detect", "segment", "obb", "pose")
_SOURCES = ("train", "val", "valid", "test")
HEADINGS = ("name", "names", "class", "classes", "labels")
PREDICATE_HEADINGS = ("predicate", "predicates", "relation", "relations")
PREDICATE_KEYS = ("predicates", "rel_categories", "predicate_classes", "idx_to_predicate")
REMARKS = ("# ", "sep=", "```")  # begin lines that hold no name
STRUCTURED = (*YAML, ".json", ".data", ".pbtxt")
_FILE_SUFFIX = re.compile(
    r"\.(txt|csv|tsv|names|labels|json|ya?ml|data|pbtxt|xml|xlsx?)$", re.IGNORECASE
)
_MARKUP = re.compile(r"[\[{<]|[\w\"']+(:( |$)| = )|- ")  # begins a line of a config
_KNOWN_FILES = (
    "Names are read from text with one on each line, a JSON list, a COCO file, "
    "a YOLO data.yaml, darknet's obj.data, or a .pbtxt label map"
)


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

    def __post_init__(self) -> None:
        """Give the names plain, single spaces. Those pasted from a web page may have others."""
        self.names = {key: " ".join(name.split()) for key, name in self.names.items()}


def read_class_list(file: Path) -> ClassList:
    """Read a file by its suffix. Any other than a config has the name of class n on line n + 1."""
    suffix = file.suffix.lower()
    with expecting(file, "a list of class names"):
        if suffix in YAML:
            return _read_yaml(file)
        if suffix == ".json":
            return ClassList(file, _by_number(_in_json(read_json(file))))
        if suffix == ".data":
            return _read_darknet(file)
        if suffix == ".pbtxt":
            return ClassList(file, _read_label_map(read_text(file)))
    return _read_lines(file)


def find_config_path(path: str, config: Path) -> Path | None:
    """Find a config's path, which is from wherever the training was run, by its longest ending."""
    parts = Path(path.replace("\\", "/")).parts
    folder = absolute(config).parent
    tries = (folder.joinpath(*parts[start:]) for start in range(len(parts)))
    return next((absolute(each) for each in tries if os.path.exists(each)), None)  # noqa: PTH110


def _read_lines(file: Path) -> ClassList:
    """Read a name a line. A blank line keeps its number; labelImg skips those at the top."""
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


def _yaml_as_text(file: Path) -> Any:
    try:  # or the class `no` would be False
        return yaml.load(read_text(file), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{file}: not valid YAML: {' '.join(str(error).split())}") from error


def _read_yaml(file: Path) -> ClassList:
    if not isinstance(content := _yaml_as_text(file), dict):
        return ClassList(file, _by_number(content or []), bare=True)
    names = content.get("names", {})
    sources = [content[key] for key in _SOURCES if content.get(key)]
    paths = [path for each in sources for path in (each if isinstance(each, list) else [each])]
    return ClassList(
        file,
        _named_file(names, file).names if isinstance(names, str) else _by_number(names),
        [f"{content.get('path') or '.'}/{path}" for path in paths],
        content["task"] if content.get("task") in _TASKS else None,
        math.prod(map(int, content.get("kpt_shape", [0]))),
    )


def _read_darknet(file: Path) -> ClassList:
    """Read ``obj.data``: lines of ``key = value``, where ``names`` is the path of the list."""
    options = dict(re.findall(r"^\s*(\w+)\s*=[ \t]*(.*?)\s*$", read_text(file), re.MULTILINE))
    listed = _named_file(options["names"], file)
    return replace(listed, file=file, sources=[options[k] for k in _SOURCES if k in options])


def _named_file(path: str, config: Path) -> ClassList:
    if not (file := find_config_path(path, config)):
        raise InputError(f"{config}: its names are in {path!r:.100}, which is not there")
    return _read_lines(file)


def _read_label_map(text: str) -> dict[str, str]:
    """Read TensorFlow's ``item { id: 1 name: "valve" }``; a ``display_name`` is preferred."""
    names = {}
    text = re.sub(r"^\s*#.*|\bkeypoints\s*:?\s*\{[^}]*\}", "", text, flags=re.MULTILINE)
    for item in re.findall(r"\bitem\s*:?\s*\{([^}]*)\}", text):
        pairs = re.findall(r"""(\w+)\s*:\s*("(?:\\.|[^"])*"|'(?:\\.|[^'])*'|\d+)""", item)
        values = {key: v if v.isdecimal() else v[1:-1].replace("\\'", "'") for key, v in pairs}
        names[values["id"]] = values.get("display_name") or values["name"]
    return names


def _in_json(content: Any) -> Any:
    """Find the names in a COCO file, Label Studio's notes, a model's config, or alone."""
    if isinstance(content, dict):
        keys = ("categories", "names", "classes", "id2label")
        content = next((content[key] for key in keys if key in content), content)
    if isinstance(content, list) and content and all(isinstance(row, dict) for row in content):
        return {row.get("id", number): row["name"] for number, row in enumerate(content)}
    if isinstance(content, dict) and all(type(value) is int for value in content.values()):
        return {number: name for name, number in content.items()}
    return content


def _by_number(names: object) -> dict[str, str]:
    if not isinstance(names, list | Mapping):
        raise ValueError(f"found {names!r:.60}, not a list of names or a map from numbers to names")
    pairs = list(names.items() if isinstance(names, Mapping) else enumerate(names))
    for key, name in pairs:
        if not (str(key).isdecimal() and isinstance(name, str)):
            raise ValueError(f"found {key}: {name!r:.60}, not a number and its name")
    return {str(int(key)): name for key, name in pairs if name.strip()}


# Lists that users save or type


def names_to_look_for(given: str) -> list[str] | dict[str, str]:
    """Read ``--names``: a file, or names with commas between them."""
    path = Path(given)
    if not _names_a_file(given):
        return re.split("[,;]", given)
    if path.suffix.lower() in STRUCTURED:
        if not (names := read_class_list(path).names):
            raise InputError(f"{path}: has no `names`. {_KNOWN_FILES}")
        listed = [name for name in names.values() if name != "__background__"]
        # A data set's `pH=7` is a name, and has no prompt.
        return dict(zip(listed, listed, strict=True)) if "=" in "".join(listed) else listed
    rows = [r for r in typed_rows(path, "class names").values() if not r[0].startswith(REMARKS)]
    if markup := next((row[0] for row in rows if _MARKUP.match(row[0])), None):
        raise InputError(
            f"{path}: has the line {markup!r:.80}, which is not a name. {_KNOWN_FILES}"
        )
    return rows[0] if len(rows) == 1 else _checked([row[0] for row in rows], path)


def predicates_to_use(given: str) -> list[str]:
    """Read ``--predicates`` as ``--names`` is read. Of a data set's file, take the predicates."""
    path, suffix = Path(given), Path(given).suffix.lower()
    if not (_names_a_file(given) and suffix in STRUCTURED):
        words = list(names_to_look_for(given))
        if words and _names_a_file(given) and words[0].strip().lower() in PREDICATE_HEADINGS:
            raise InputError(f"{path}: {words[0]!r} looks like a heading; remove it")
        return words
    with expecting(path, "a list of predicates"):
        content = read_json(path) if suffix == ".json" else _yaml_as_text(path)
        if isinstance(content, dict):
            key = next((key for key in PREDICATE_KEYS if key in content), None)
            if key is None:
                raise ValueError(f"it is no list, and has none of {', '.join(PREDICATE_KEYS)}")
            content = content[key]
        return [word for word in _by_number(_in_json(content)).values() if word != "__background__"]


def _names_a_file(given: str) -> bool:
    return bool(_FILE_SUFFIX.search(given)) or ("," not in given and os.path.isfile(given))  # noqa: PTH113


def read_names(path: Path) -> list[str]:
    """Read a JSON list, a YOLO ``data.yaml``, or a name a line, with synonyms after commas."""
    if path.suffix.lower() in YAML:
        names = read_class_list(path).names
        return _checked([names.get(str(number)) for number in range(len(names))], path)
    if path.suffix.lower() == ".json":
        return _checked(read_json(path), path)
    rows = typed_rows(path, "class names")
    for (before, _), (number, _) in pairwise(rows.items()):
        if number > before + 1:
            raise InputError(
                f"{path}, line {before + 1}: is blank, so the later classes' numbers are unclear; "
                "delete it, or write its class's name or __background__ there"
            )
    return _checked([row[0] for row in rows.values()], path)


def _checked(names: object, path: Path) -> list[str]:
    if not isinstance(names, list) or not all(isinstance(n, str) and n.strip() for n in names):
        raise InputError(f"{path}: not a list of class names")
    if len(names) > 1 and all(re.match(r"\d", name) for name in names[1:]):
        raise InputError(f"{path}: its lines start with numbers; keep only the names, in order")
    if names and names[0].strip().lower() in HEADINGS:
        raise InputError(f"{path}: {names[0]!r} looks like a heading, not a class; remove it")
    return [" ".join(name.split()) for name in names]
