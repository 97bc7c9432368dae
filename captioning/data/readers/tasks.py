"""Label Studio's JSON export: tasks whose annotations hold the text that people typed."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from captioning.data.readers.columns import Fields, Named, find_fields, plain
from captioning.data.readers.images import Catalogue, as_object, peek
from captioning.data.readers.records import OF_REGIONS, add_record
from relgraph.errors import InputError
from relgraph.io import label_studio
from relgraph.io.reading import Faults, rows


def is_task_list(path: Path) -> bool:
    return label_studio.is_task(next(rows(path, by_line=True), ("", None))[1])


def read_tasks(faults: Faults, named: Named) -> Catalogue:
    """``--columns`` may name the ``image`` in a task's data, and the ``caption``'s text areas."""
    images, areas = Catalogue(), _text_areas(faults, named)
    for place, task in rows(faults.path, by_line=True):
        with faults.at(place, image=peek(peek(task, "data"), "image")):
            photo, captions = label_studio.photo_of(as_object(task), dict(named).get("image")), []
            for result in _typed(task):
                if result["from_name"] not in areas:
                    faults.left_out[f"texts in {result['from_name']!r:.40}"] += 1
                elif result["value"].keys() & {"x", "points"}:
                    faults.left_out[OF_REGIONS] += 1
                else:
                    text = result["value"]["text"]
                    captions += text if isinstance(text, list) else [text]
            add_record(images, Fields(0, None, (1,)), [photo, captions], faults)
    return images


def _typed(task: dict[str, Any]) -> list[dict[str, Any]]:
    results = (result for each in label_studio.annotations_of(task) for result in each)
    return [result for result in results if result.get("type") == "textarea"]


def _text_areas(faults: Faults, named: Named) -> list[str]:
    """The names of those that hold captions. A project may have others, as for remarks."""
    found: dict[str, None] = {}
    for _, task in rows(faults.path, by_line=True):
        with suppress(LookupError, TypeError, AttributeError):  # it is named when it is read
            found |= {str(result["from_name"]): None for result in _typed(task)}
    names, wanted = list(found), dict(named).get("caption")
    if not names:
        raise InputError(
            f"{faults.path}: is Label Studio's export, but no annotation has a text area's text; "
            "drafts and predictions are not read"
        )
    if wanted:
        chosen = [name for name in names if plain(name) in map(plain, wanted.split("+"))]
    elif names[1:]:
        chosen = []
        with suppress(ValueError):  # two are as likely
            fields = find_fields((*names, "file_name"), kinds=())
            chosen = [names[column] for column in fields.captions] if fields else []
    else:
        chosen = names
    if not chosen:
        raise InputError(
            f"{faults.path}: is Label Studio's export with the text areas "
            f"{', '.join(map(repr, names))}; choose with --columns caption=NAME"
        )
    return chosen
