"""``relgraph teach``: from labels and photos to a run."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from relgraph.devices import PhotoPrecision
from relgraph.errors import InputError
from relgraph.files import Paths, as_path, as_paths, read_json, real_path, write_json
from relgraph.io.graph_files import file_terms
from relgraph.relations.config import RelationConfig, RelationSet
from relgraph.relations.taught_model import TaughtModel
from relgraph.runs.folder import VERSION, Run, seen_digests
from relgraph.runs.settings import as_dict, load_config
from relgraph.runs.tensors import save_tensors
from relgraph.runs.terms import OBJECT_MODELS, joined_terms, run_terms
from relgraph.runtime import progress as progress_bar
from relgraph.teaching.examples import Example, Viewer
from relgraph.teaching.labels import Labels, read_labels
from relgraph.teaching.learner import Learner
from relgraph.teaching.report import Report, make_report

log = logging.getLogger(__name__)

SEEN = "stores/seen"  # in the run: what the frozen networks saw in each photo


def teach(
    labels: Paths,
    photos: Paths,
    out: str | Path,
    *,
    everyday: bool = False,
    overwrite: bool = False,
    precision: PhotoPrecision = "auto",
    progress: Callable[[str, int, int], object] | None = None,
) -> dict[str, Any]:
    """Learn your own names and predicates from a handful of photos, as ``relgraph teach`` does.

    Return what ``--json`` prints: the scores on held-out photos, before and after.

    >>> report = teach("graphs/", "photos/", "runs/mine")
    >>> graph = graph_from_photo("new.jpg", model="runs/mine")

    Args:
        labels: Graph files, relation files, or boxes alone.
        photos: Folders or files. Photos without labels are left out.
        out: The run, which serves as any ``model``. Teach into it again when you have more labels.
        everyday: Let its graphs have everyday things too.
        overwrite: Replace a model in ``out`` that was taught from other files.
        precision: That of the detector and the backbone.
        progress: Is called with what is being done, the steps done, and their number.
    """
    sources = as_paths(labels)
    marked = read_labels(sources, as_paths(photos))
    if marked.is_open_ended and not everyday:
        log.warning("many of the names are everyday ones; to find others like them, add --everyday")
    return teach_from(marked, sources, as_path(out), everyday, overwrite, precision, progress)


def teach_from(
    labels: Labels,
    sources: Sequence[Path],
    out: Path,
    everyday: bool,
    overwrite: bool = False,
    precision: PhotoPrecision = "auto",
    progress: Callable[[str, int, int], object] | None = None,
) -> Report:
    """Do :func:`teach`'s work, once the labels have been read from their ``sources``."""
    data = [RelationSet(str(real_path(path))) for path in sources]
    tell = progress or (lambda *_: None)
    with _claimed(out, data, overwrite), torch.no_grad():
        viewer, examples = Viewer(out / SEEN, precision), list[Example]()
        photos = sorted(labels.photos, key=lambda photo: not photo.complete)
        for photo in progress_bar(photos, "photos", "photo"):
            tell("looking at photos", len(examples), len(photos))
            examples.append(viewer.example(photo))
        log.info("learning from %d photos, of which %d are new", len(photos), viewer.new)
        steps = count(1)
        tell("learning", 0, Learner.steps)
        learner = Learner(labels, everyday, lambda: tell("learning", next(steps), Learner.steps))
        model, drafts = learner.learn(examples)
        report = make_report(labels, examples, learner.untaught(examples), drafts)
        report["everyday"] = everyday
        model.config.data = data
        _save(model, labels, sources, out, report)
        viewer.forget_others()
    return report


def _is_taught(out: Path) -> bool:
    """Whether a folder is a taught run, even a half-written one, and not the export of one."""
    if not (out / "run.json").is_file():
        return False
    labels = out / "labels.json"
    has_card = (out / "README.md").exists()
    return (out / SEEN).is_dir() or (
        labels.is_file() and "taught" in read_json(labels) and not has_card
    )


@contextmanager
def _claimed(out: Path, data: list[RelationSet], overwrite: bool) -> Iterator[None]:
    """Make ``out`` a taught run, unless it holds anything else, and keep other writers out."""
    if _is_taught(out):
        run = Run(out, "relations")
        earlier = load_config(RelationConfig, run.config).data if run.weights.exists() else data
        if not (overwrite or any(source in data for source in earlier)):
            raise InputError(
                f"{out}: was taught from {', '.join(source.relations for source in earlier)}; "
                "name that too, or choose another --out, or add --overwrite to replace the model"
            )
    elif out.is_file() or any(path.name != "stores" for path in out.glob("[!.]*")):
        raise InputError(f"{out}: exists and is not a taught run; choose a new or empty folder")
    (out / SEEN).mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(out / ".lock", timeout=0):
            yield
    except Timeout:
        raise InputError(f"{out}: another process is teaching this run") from None


def _save(
    model: TaughtModel, labels: Labels, sources: Sequence[Path], out: Path, report: Report
) -> None:
    """Replace the run's model. If that is cut short, it has no weights rather than wrong ones."""
    write_json(out / "run.json", {"version": VERSION, "task": "relations"})
    run, base = Run(out, "relations"), model.run
    state = model.weights.state_dict()
    # The starter's weights are in fp16, so that loses nothing.
    state |= {key: x.half() for key, x in state.items() if torch.equal(x, x.half().to(x))}
    save_tensors(staged := out / ".weights.safetensors", state)
    run.weights.unlink(missing_ok=True)
    run.save_config(as_dict(model.config))
    run.write("labels", model.labels)
    run.write("scores", report)
    digests = {digest for photo in labels.photos for digest in photo.digests}
    digests |= seen_digests(base) or set()
    run.write("seen", {"validation_images": report["scored_photos"], "digests": sorted(digests)})
    terms = run_terms(base.path), run_terms(OBJECT_MODELS), *map(file_terms, sources)
    run.write("terms", {"terms": joined_terms(*terms)})
    staged.replace(run.weights)
