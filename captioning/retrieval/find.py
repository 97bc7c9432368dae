"""Finding photos: what ``captioning search`` does."""

import heapq
import logging
import shutil
from collections.abc import Mapping
from pathlib import Path

from filelock import FileLock

from captioning.retrieval.retriever import Match, Retriever
from captioning.retrieval.zero_shot import (
    best_stored,
    embed_sentences,
    photo_vectors,
    require_text_space,
)
from relgraph.digests import short_digest
from relgraph.errors import DamagedFileError, InputError
from relgraph.extraction import fill_store
from relgraph.files import Paths, as_path, as_paths, real_path
from relgraph.io.export import PICTURES
from relgraph.io.outputs import is_picture, require_free
from relgraph.io.photos import find_photos, photos_for, skip_broken
from relgraph.io.store import RegionStore
from relgraph.recipe import Recipe
from relgraph.regions import words
from relgraph.regions.config import SIGLIP, located
from relgraph.relations.stores import label_store
from relgraph.relations.triplets import find_triplets, has_gap
from relgraph.runs.hub import weight_digests

log = logging.getLogger(__name__)

MAX_SHEET = 100


def search_photos(
    query: str,
    *,
    photos: Paths | None = None,
    store: str | Path | None = None,
    run: str | Path | None = None,
    triplet: bool = False,
    top: int = 10,
    sheet: str | Path | None = None,
    backbone: str | None = None,
    overwrite: bool = False,
) -> list[Match]:
    """Find the photos that fit a sentence, the best first, as ``captioning search`` does.

    Args:
        query: A sentence, or a triplet with gaps, such as ``"person riding ?"``.
        photos: Files or folders. What is extracted from them is kept for the next query.
        store: Search this region store instead; ``photos`` then serve only the ``sheet``. For a
            triplet, graph files and relation files will do too.
        run: A retrieval run. Without one, the backbone's own text encoder reads the sentence.
        triplet: Read the query as a triplet although it has no gap.
        top: How many to return.
        sheet: Also save them as one picture, in a file such as ``found.png``.
        backbone: For ``photos``, another SigLIP model than the default.
        overwrite: Let the ``sheet`` replace a file of yours, such as an edited sheet.
    """
    triplet = triplet or (has_gap(query) and not run)
    if top < 1:  # each mistake is refused now, not after the photos are extracted
        raise InputError(f"--top must be above 0, not {top}")
    if not (photos or store):
        raise InputError("give --photos or --store")
    if not query.strip():
        raise InputError("the query is empty")
    if triplet and (run or not store):
        raise InputError(
            "a triplet is looked up in stored graphs: give no run, and --store, after "
            "`relgraph extract` and `relgraph label`. In a sentence, leave out the lone ?"
        )
    if backbone and (store or run):
        raise InputError("--backbone goes with --photos alone; a store or a run has its own")
    if sheet and not photos:
        raise InputError("--sheet shows the photos, so give --photos too")
    if sheet and Path(sheet).suffix.lower()[1:] not in PICTURES:
        raise InputError(f"{sheet}: cannot write a picture of this type; use .png, .svg or .pdf")
    if sheet and top > MAX_SHEET:
        raise InputError(f"--top is {top}; the limit for a sheet is {MAX_SHEET}")

    given = find_photos(as_paths(photos))
    found = {key: path for key, path in given.items() if not is_picture(path)}
    if photos and not found:
        raise InputError("the only photos there are pictures that relgraph drew")
    store, sheet = store and as_path(store), sheet and as_path(sheet)
    require_free(as_paths(sheet or None), found.values(), overwrite, "sheet")
    if triplet:
        hits = find_triplets(query, Path(store or ""), top=top)
        matches = [Match(t.image_id, t.score, {" ".join(t[:3]): t.score}) for t in hits]
    elif run:
        matches = _by_run(Retriever.from_run(run), query, store, found, top)
    else:
        matches = _by_backbone(query, store, found, located(backbone or SIGLIP), top)
    if store:  # whose ids may be other than the photos' names
        found = photos_for((str(m.image_id) for m in matches), found, pair_lone=False)
    matches = [m._replace(photo=str(found.get(str(m.image_id), ""))) for m in matches]
    if sheet and matches:
        from relgraph.drawing.sheet import contact_sheet  # it imports Matplotlib

        notes = [", ".join([f"{m.score:.3f}", *m.concepts]) for m in matches]
        cells = [(m.photo, str(m.image_id), note) for m, note in zip(matches, notes, strict=True)]
        contact_sheet(query, cells, Path(sheet), overwrite)
    return matches


def _by_backbone(
    query: str, store: str | Path | None, photos: Mapping[str, Path], backbone: str, top: int
) -> list[Match]:
    regions = RegionStore(store, edges=None) if store else None
    recipe = Recipe.of(**regions.recipe) if regions is not None else Recipe.of(backbone=backbone)
    require_text_space(store or "--backbone", recipe)
    [sentence] = embed_sentences(recipe, [query])
    if regions is not None:
        return [Match(key, score, {}) for key, score in best_stored(regions, sentence, top)]
    vectors = photo_vectors(backbone, photos)
    matches = (Match(image_id, float(vector @ sentence), {}) for image_id, vector in vectors)
    return heapq.nlargest(top, matches, key=lambda match: match.score)


def _by_run(
    model: Retriever, query: str, store: str | Path | None, photos: Mapping[str, Path], top: int
) -> list[Match]:
    """Rank by a retrieval run. Photos go into a store in the cache, for their folder and recipe."""
    text = model.read(query)
    if store:
        return model.best_in_store(text, Path(store), top)
    model.recipe.require_photos_fit(model.run.path)
    name, path = next(iter(photos.items()))
    folder = real_path(path.absolute().parents[name.count("/")])
    made_by = model.recipe.text, *weight_digests(model.regions.settings)
    cached = words.cache_folder() / "stores" / short_digest([str(folder), *made_by])
    cached.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(cached.with_suffix(".lock")):  # another query's new photos would shift the rows
        try:
            return model.best_in_store(text, cached, top, _cached_rows(model, photos, cached))
        except DamagedFileError as error:
            log.warning("%s: is damaged, so this cache is made again", error.path)
            shutil.rmtree(cached)
            return model.best_in_store(text, cached, top, _cached_rows(model, photos, cached))


def _cached_rows(model: Retriever, photos: Mapping[str, Path], store: Path) -> list[int]:
    """Bring the cached store up to date, and return these photos' rows in it."""
    broken = fill_store(photos, store, model.recipe, track=False)
    skip_broken(broken, len(photos))
    ids = (label_store(store, model.labeller) if model.labeller else RegionStore(store)).ids
    return [row for row, key in enumerate(ids) if key in photos and key not in broken]
