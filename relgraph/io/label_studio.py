"""The parts of a task in Label Studio's JSON export, which may hold boxes or captions."""

from typing import Any

from relgraph.io.ids import PHOTO_ENDING


def is_task(row: object) -> bool:
    return (
        isinstance(row, dict)
        and isinstance(row.get("data"), dict)
        and isinstance(row.get("annotations", row.get("completions")), list)
    )


def photo_of(task: dict[str, Any], key: str | None = None) -> str:
    """The photo's address. A project chooses the ``key`` that has it, so it is found by value."""
    data = task["data"]
    if key:
        return str(data[key])
    paths = {key: value.partition("?X-")[0] for key, value in data.items() if type(value) is str}
    photos = [key for key, path in paths.items() if PHOTO_ENDING.search(path)]
    if "image" in paths or len(photos) == 1:
        return str(paths["image" if "image" in paths else photos[0]])
    raise ValueError(f"a task's data must name one photo, and has the keys {[*data]!r:.100}")


def annotations_of(task: dict[str, Any]) -> list[list[dict[str, Any]]]:
    """Each annotation's results. Skipped annotations, drafts and predictions do not count."""
    annotations = task["completions" if "completions" in task else "annotations"]
    return [each["result"] for each in annotations if not each.get("was_cancelled")]
