"""Writing captions as a COCO results file."""

import json
from collections.abc import Sequence
from pathlib import Path

from captioning.data.sets import Example
from relgraph.io.outputs import write_output


def write_results(
    path: Path, examples: Sequence[Example], captions: Sequence[str], overwrite: bool = False
) -> None:
    """Write a COCO results file, in ASCII, which pycocotools reads in any locale."""
    ids = (example.image.typed_id for example in examples)
    rows = [{"image_id": i, "caption": text} for i, text in zip(ids, captions, strict=True)]
    write_output(path, json.dumps(rows, indent=1), "results", overwrite)
