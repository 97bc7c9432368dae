"""``relgraph graph`` and ``extract``."""

import logging
from pathlib import Path

from relgraph.console import print_json, report_broken
from relgraph.drawing.figure import draw_graph
from relgraph.drawing.summary import summarise
from relgraph.io import export
from relgraph.io.files import write_json
from relgraph.io.photos import find_photos, readable_photos
from relgraph.regions.config import DetectorConfig, RegionConfig
from relgraph.regions.extraction import extract
from relgraph.regions.extractor import RegionExtractor
from relgraph.relations.labeller import MotifsLabeller
from relgraph.relations.model import RelationModel
from relgraph.runtime import progress
from relgraph.settings import override

log = logging.getLogger(__name__)


def run_graph(
    photos: list[str], model: str | None, out: Path, top: int, as_json: bool, flags: list[str]
) -> None:
    config = override(DetectorConfig(), flags, "regions")
    found = find_photos(photos)
    pictures = {(out / f"{image_id}.png").resolve() for image_id in found}  # from an earlier call
    found = {image_id: path for image_id, path in found.items() if path.resolve() not in pictures}
    labeller = MotifsLabeller(RelationModel.load(model))
    extractor = RegionExtractor(config)
    results, broken = [], dict[str, str]()
    bar = progress(found.items(), "graphs", "photo")
    for image_id, photo in readable_photos(bar, broken):
        graph = labeller(extractor({image_id: photo})[0])
        draw_graph(graph, photo, out / f"{image_id}.png", top=top)
        results.append(export.graph_to_dict(graph))
        write_json(out / f"{image_id}.json", {"version": export.VERSION} | results[-1])
        if not as_json:
            bar.write("\n  ".join([image_id, *summarise(graph, top).lines()]))
    if as_json:
        print_json(results)
    if results:
        log.info("wrote JSON and PNG files to %s", out)
    report_broken(broken)


def run_extract(photos: list[str], out: Path, flags: list[str]) -> None:
    found = find_photos(photos)
    broken = extract(found, out, override(RegionConfig(), flags, "regions"))
    log.info("%s holds %d of these %d photos", out, len(found) - len(broken), len(found))
    report_broken(broken)
