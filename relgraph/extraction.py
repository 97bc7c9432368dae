"""Filling a region store from photos, in a way that can be stopped and resumed."""

import logging
from collections.abc import Callable, Mapping, Sequence
from hashlib import sha256
from pathlib import Path
from typing import Any

from torch_geometric.data import HeteroData

from relgraph.devices import PhotoPrecision
from relgraph.digests import photo_hash
from relgraph.distributed import independent_process
from relgraph.errors import InputError
from relgraph.files import Paths, as_path, as_paths
from relgraph.io.outputs import without_pictures
from relgraph.io.photos import find_photos, skip_broken
from relgraph.io.store import (
    RegionStore,
    add_shard,
    note_photos,
    open_filled_store,
    require_recipe,
    stored_hashes,
    stored_recipe,
)
from relgraph.pipeline import SceneGraphGenerator
from relgraph.recipe import OWN_BOXES, Recipe
from relgraph.regions.aliases import Aliases
from relgraph.regions.config import RegionConfig
from relgraph.regions.extractor import RegionExtractor
from relgraph.regions.own_boxes import OwnBoxes
from relgraph.runs.hub import weight_digests
from relgraph.runtime import save_in_chunks

log = logging.getLogger(__name__)

SHARD_ROWS = 4096


def extract(
    photos: Paths,
    out: str | Path,
    *,
    names: Aliases | None = None,
    rename: Aliases | None = None,
    without: Sequence[str] | None = None,
    boxes: Paths | None = None,
    regions: Mapping[str, object] | None = None,
    precision: PhotoPrecision = "auto",
) -> RegionStore:
    """Store photos' boxes and features, as ``relgraph extract`` does. :func:`label` adds edges.

    Photos that are stored already cost nothing, and a broken one is skipped with a warning.

    Args:
        photos: A file or a folder, or a list of them.
        out: The store, which is created or brought up to date.
        names: Look for these names only. This, ``rename`` and ``without`` are as for
            :class:`SceneGraphGenerator`.
        boxes: Your own boxes, in place of the detector's: box, graph or relation files.
        regions: Settings, as ``--regions.KEY`` gives them: ``{"preset": "fast"}``.
        precision: That of the detector and the backbone.
    """
    found, fill = _prepared(
        photos, out, boxes, regions, precision, names=names, rename=rename, without=without
    )
    skip_broken(fill(found), len(found))
    return open_filled_store(as_path(out))


def extract_share(photos: Paths, out: str | Path, **options: Any) -> dict[str, str]:
    """Store this process's share of the photos, and return a message for each broken one.

    This is ``relgraph extract``, which several processes may run at once. The ``options`` are
    those of :func:`extract`.
    """
    found, fill = _prepared(photos, out, **options)
    with independent_process() as (rank, total):
        share = {image_id: found[image_id] for image_id in sorted(found)[rank::total]}
        broken = fill(share)
        whose = f"process {rank}'s" if total > 1 else "these"
        log.info("%s holds %d of %s %d photos", out, len(share) - len(broken), whose, len(share))
        if total > 1:  # now, as torchrun may stop this process once another has ended
            for message in broken.values():
                log.warning("skipped %s", message)
    if broken and total > 1:
        raise InputError(f"process {rank} skipped {len(broken)} of its photos, named above")
    return broken


def _prepared(
    photos: Paths,
    out: str | Path,
    boxes: Paths | None = None,
    regions: Mapping[str, object] | None = None,
    precision: PhotoPrecision = "auto",
    **words: Any,
) -> tuple[dict[str, Path], Callable[[Mapping[str, Path]], dict[str, str]]]:
    """Find the photos, and return them with a function that stores any of them."""
    found = without_pictures(find_photos(as_paths(photos)))
    files, store = as_paths(boxes), as_path(out)
    config, stored = RegionConfig.parse(regions, boxes=files, **words), stored_recipe(store)
    recipe = config.recipe(stored if stored.detector else None)  # what is unset is as stored
    own_boxes = OwnBoxes(files, found) if files else None
    return found, lambda some: fill_store(some, store, recipe, boxes=own_boxes, precision=precision)


def fill_store(
    photos: Mapping[str, Path],
    store: Path,
    recipe: Recipe,
    *,
    boxes: OwnBoxes | None = None,
    precision: PhotoPrecision = "auto",
    track: bool = True,
) -> dict[str, str]:
    """Store the photos that are new or have changed, and return a message for each broken one.

    A store goes on with the revisions that it began with; the recipe's are for a new one. With
    ``track`` it records the photos' folder, and so leaves out those that are deleted from there.
    """
    revisions = stored_recipe(store).revisions or recipe.revisions
    pinned = recipe.without_revisions().with_revisions(revisions)
    extractor = RegionExtractor(pinned, boxes=boxes, precision=precision)
    require_recipe(store, recipe, weights := weight_digests(recipe.settings))
    if recipe.detector == OWN_BOXES and boxes is None:
        raise InputError(f"{store}: its detector is {OWN_BOXES!r}, so it needs your --boxes")
    stored = stored_hashes(store)
    hashes = {image_id: _hash(image_id, path, boxes) for image_id, path in photos.items()}
    missing = {key: path for key, path in photos.items() if stored.get(key) != hashes[key]}
    if track:
        note_photos(store, {key: path for key, path in photos.items() if key not in missing})
    if not missing:
        return {}

    log.info("extracting %d of %d photos into %s", len(missing), len(photos), store)
    if changed := [image_id for image_id in missing if image_id in stored]:
        log.warning(
            "%d of them, such as %s, replace other photos or boxes stored under the same name",
            len(changed),
            changed[0],
        )
    if stored and extractor.namer and stored_recipe(store).namer != extractor.recipe.namer:
        log.warning(
            "%s: its first photos were named by an earlier namer, and stay as they are; extract to "
            "a new store to name all alike",
            store,
        )
    store.mkdir(parents=True, exist_ok=True)
    broken: dict[str, str] = {}
    generator = SceneGraphGenerator.from_parts(extractor, None, names=recipe.expected_names)

    def save(graphs: list[HeteroData]) -> None:
        digests = [hashes[graph.image_id] for graph in graphs]
        add_shard(store, graphs, digests, extractor.recipe.settings, weights)

    save_in_chunks(generator.stream(missing, broken), save, SHARD_ROWS)
    if track:
        note_photos(store, {key: path for key, path in missing.items() if key not in broken})
    for image_id in broken.keys() & stored.keys():
        broken[image_id] += " (the store still holds its earlier version)"
    return broken


def _hash(image_id: str, path: Path, boxes: OwnBoxes | None) -> str:
    """Hash the photo, and the user's boxes for it."""
    digest = photo_hash(path)
    return sha256((digest + boxes.fingerprint(image_id)).encode()).hexdigest() if boxes else digest
