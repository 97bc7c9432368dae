"""Choosing the list that names a folder's YOLO classes, among those that lie near it."""

from contextlib import suppress
from functools import reduce
from pathlib import Path

from relgraph.errors import InputError
from relgraph.io.class_lists import YAML, ClassList, read_class_list, resolved
from relgraph.io.folders import absolute
from relgraph.io.reading import head

_PLAIN = ("classes.txt", "*.names", "*.labels", "notes.json")
_CONFIGS = ("*.data", *(f"*{suffix}" for suffix in YAML))
_USUAL = ("classes.txt", "data.yaml")  # these count, whatever a config beside them says
_LEVELS = 4  # the labels' folder, and those above it


def classes_for(folder: Path, example: Path) -> tuple[ClassList, list[Path]]:
    """The classes of the labels in ``folder``, such as ``example``, and the files that give them.

    The nearest lists count, and so does the data set's own config further up. A config that is
    about other photos does not. What is left must agree.
    """
    folder, faults = absolute(folder), list[str]()
    lists: list[ClassList] = []
    for level, place in enumerate([folder, *folder.parents][:_LEVELS]):
        found = _lists_in(place, faults)
        own = [each for each in found if _is_about(each, absolute(example))]
        if configs := own or [each for each in found if each.file.suffix == ".data"]:
            found = [each for each in found if each in configs or each.file.name in _USUAL]
        if any(each.names for each in lists) and not own:
            beside = level <= 2 and "labels" in folder.relative_to(place).parts
            found = [each for each in found if beside and each.file.suffix in YAML]
        lists += found
        if own:
            break
    named = [each for each in lists if each.names]
    if faults and not any(each.file.suffix not in (".names", ".labels") for each in named):
        raise InputError(faults[0])
    if not named:
        raise InputError(
            f"{folder}: has YOLO labels, but not their names; put classes.txt or data.yaml in it"
        )
    return reduce(_merged, lists), [each.file for each in lists]


def _lists_in(folder: Path, faults: list[str]) -> list[ClassList]:
    """Any other program's config is passed over. ``faults`` gets those of YOLO's own files."""
    files = [file for pattern in (*_PLAIN, *_CONFIGS) for file in sorted(folder.glob(pattern))]
    lists = []
    for file in (file for file in files if file.is_file() and file.name[0] != "."):
        try:
            found = read_class_list(file)
            named = found.names and not found.bare
            if named or (file.stem == "data" and (found.task or found.key_points)):
                lists.append(found)
        except InputError as error:
            if file.name == "classes.txt":
                raise
            if file.name in ("data.yaml", "obj.data", "obj.names"):
                faults.append(str(error))
    return lists


def _is_about(config: ClassList, labels: Path) -> bool:
    """Whether a config's folders or lists of photos include those of this label file."""
    parts = ["images" if part == "labels" else part for part in labels.parent.parts]
    photos = Path(*parts)
    for source in (resolved(path, config.file) for path in config.sources):
        if source and source.is_dir() and photos.is_relative_to(source):
            return True
        with suppress(InputError):
            first = head(source)[:1] if source and source.is_file() else []
            if first and Path(first[0][1].replace("\\", "/")).parent.name == photos.name:
                return True
    return False


def _merged(one: ClassList, other: ClassList) -> ClassList:
    """Two lists as one. The shorter may have been written before classes were added."""
    for key, name in one.names.items():
        if (rival := other.names.get(key, name)).casefold() != name.casefold():
            raise InputError(
                f"{one.file} and {other.file} disagree: class {key} is {name!r} in the first and "
                f"{rival!r} in the second. Correct the wrong one, or move it away"
            )
    return ClassList(
        other.file if len(other.names) >= len(one.names) else one.file,
        one.names | other.names | one.names,
        task=one.task or other.task,
        key_points=one.key_points or other.key_points,
    )
