"""Data sets: completing their paths, splitting them, and joining captions with stored graphs."""

import logging
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch_geometric.data import HeteroData

from captioning.config import HELD_OUT_SHARE, CaptionSet
from captioning.data.readers import read_catalogue
from captioning.data.readers.catalogue import CaptionedImage, Catalogue
from captioning.data.readers.columns import Columns, as_columns
from captioning.data.synthetic import synthetic_set
from captioning.data.tokenizer import tokenize
from captioning.data.true_objects import TrueObjects
from relgraph.digests import short_digest, shuffled
from relgraph.distributed import barrier, main_first, this_process
from relgraph.errors import InputError
from relgraph.extraction import fill_store
from relgraph.files import as_path, real_path
from relgraph.graph import require_finite
from relgraph.io.ids import EXACT, SHORT_ID, ByImage, example_with_hint
from relgraph.io.locations import photo_paths
from relgraph.io.photos import find_photos, skip_broken
from relgraph.io.relations.entities import Scene, SceneFiles
from relgraph.io.store import RegionStore, stored_recipe
from relgraph.recipe import Recipe
from relgraph.relations.labellers import Labeller
from relgraph.relations.stores import label_store

log = logging.getLogger(__name__)

MAX_HELD_OUT = 5000  # images for validation, and as many for testing
PATH_KEYS = ("captions", "photos", "store", "entities", "boxes")  # of a data set


@dataclass(slots=True, eq=False)
class Example:
    """An image's captions and its graph. Both may stay on disk until they are asked for."""

    images: Catalogue | Sequence[CaptionedImage]
    number: int  # among the images
    store: RegionStore
    row: int
    entities: SceneFiles | None = None  # a folder that has its phrases and their boxes
    objects: TrueObjects | None = None  # a file that has its true boxes

    def __reduce__(self) -> tuple[Any, ...]:
        """Send a loader that is not forked only this image."""
        return Example, ([self.image], 0, self.store, self.row, self.entities)

    @property
    def image(self) -> CaptionedImage:
        return self.images[self.number]

    def graph(self) -> HeteroData:
        return self.store.get(self.row)

    def scene(self) -> Scene | None:
        """Read its phrases and their boxes, if it has Entities."""
        return self.entities.of_photo(self.image.file_name) if self.entities else None

    def words(self) -> list[list[str]]:
        """Return each caption's words: the file's own tokens, where it has them."""
        image = self.image
        return image.tokens or [tokenize(text) for text in image.captions]

    def fingerprint(self) -> str:
        return image_fingerprint(self.image)


def image_fingerprint(image: CaptionedImage) -> str:
    """Return a digest by which an image and its captions are known in any caption file."""
    return short_digest([image.file_name.rpartition("/")[2], sorted(image.captions)])


def captioned_in(examples: Sequence[Example], start: float, stop: float) -> list[Example]:
    """Order the captioned images by a hash, and strip those outside two shares of that order."""
    if (start, stop) == (0, 1):
        return list(examples)
    names = shuffled({example.fingerprint() for example in examples if example.image.captions})
    kept = set(names[round(start * len(names)) : round(stop * len(names))])

    def stripped(example: Example) -> Example:
        image = replace(example.image, captions=[], tokens=None)
        return Example([image], 0, example.store, example.row)

    return [e if e.fingerprint() in kept else stripped(e) for e in examples]


def graphs_of(examples: Sequence[Example]) -> list[HeteroData]:
    """Read their graphs, and refuse one that holds NaN."""
    return [require_finite(example.graph()) for example in examples]


def load_examples(
    source: CaptionSet,
    splits: Sequence[str],
    recipe: Recipe,
    labeller: Labeller | None,
    val_share: float = HELD_OUT_SHARE,
) -> list[Example]:
    """Return the images of ``splits``, after extracting and labelling those not stored yet.

    Every process must call it. They share the extraction.
    """
    if source.photos:
        recipe.require_photos_fit(source.photos)
    images, chosen = main_first(lambda: split_images(source, splits, val_share))
    if not chosen:
        return []
    with barrier():
        path = Path(str(source.store))
        store_recipe = stored_recipe(path) or recipe  # a store keeps the detector it began with
        recipe.check_features(path, store_recipe)
    keys = _extract(source, images, chosen, store_recipe) if source.photos else None
    store = main_first(lambda: label_store(path, labeller) if labeller else RegionStore(path, None))
    with barrier():
        return _join(source, images, chosen, store, keys)


def _extract(
    source: CaptionSet, images: Catalogue, chosen: Sequence[int], recipe: Recipe
) -> list[str | None]:
    """Store the chosen photos, and return each image's id there; none if lost or broken."""
    path, (rank, ranks) = Path(str(source.store)), this_process()
    with barrier():
        photos = find_photos([str(source.photos)])
        keys = among_photos(images, photos)
        wanted = {key: photos[key] for number in chosen if (key := keys[number])}
        if lost := [images[number].file_name for number in chosen if not keys[number]]:
            first = example_with_hint(lost, photos)
            if not wanted:
                raise InputError(
                    f"{source.photos}: has none of the photos in {source.captions}, such as {first}"
                )
            message = "%s: leaving out %d of %d images that have no photo in %s, such as %s"
            log.warning(message, source.captions, len(lost), len(chosen), source.photos, first)
    if ranks > 1:
        with barrier():
            fill_store({key: wanted[key] for key in sorted(wanted)[rank::ranks]}, path, recipe)
    with barrier():
        broken = fill_store(wanted, path, recipe)  # so that each learns of all broken photos
        skip_broken(broken, len(wanted))
    return [None if key in broken else key for key in keys]


def _join(
    source: CaptionSet,
    images: Catalogue,
    chosen: Sequence[int],
    store: RegionStore,
    keys: Sequence[str | None] | None,
) -> list[Example]:
    """Find the chosen images' rows: by their ``keys`` if they come from photos, else by name."""
    if keys is None:
        rows = in_store(images, store)
    else:  # the store may also hold old rows of lost or broken photos
        stored = {key: row for row, key in enumerate(store.ids)}
        rows = [stored.get(key) if key else None for key in keys]
        chosen = [number for number in chosen if keys[number]]
    if missing := [images[number].file_name for number in chosen if rows[number] is None]:
        name, first = source.captions or source.photos, example_with_hint(missing, store.ids)
        if len(missing) == len(chosen):
            raise InputError(
                f"{store.path}: has none of the images in {name}, such as {first}; "
                f"its ids are like {store.get(0).image_id}"
            )
        message = "%s: leaving out %d of %d images that have no regions, such as %s"
        log.warning(message, name, len(missing), len(chosen), first)
    examples = [Example(images, n, store, row) for n in chosen if (row := rows[n]) is not None]
    if source.entities:
        _add_entities(examples, source.entities)
    if source.boxes:
        add_true_objects(examples, Path(source.boxes), source.photos)
    return examples


def add_true_objects(examples: Sequence[Example], boxes: Path, photos: str | None) -> None:
    names = [example.image.file_name for example in examples]
    objects = TrueObjects(boxes, {name: Path(photos or "", name) for name in names})
    for example, name in zip(examples, names, strict=True):
        example.objects = objects if name in objects.of_photo else None
    if lacking := [name for name in names if name not in objects.of_photo]:
        message = "%s: has no boxes for %d of %d images, such as %s"
        log.warning(message, boxes, len(lacking), len(examples), lacking[0])


def _add_entities(examples: Sequence[Example], folder: str) -> None:
    files = SceneFiles(Path(folder))
    for example in examples:
        example.entities = files if files.id_of(example.image.file_name) else None
    if lacking := [example.image.file_name for example in examples if not example.entities]:
        message = "%s: has no phrases for %d of %d images, such as %s"
        log.warning(message, folder, len(lacking), len(examples), lacking[0])


def split_images(
    source: CaptionSet, splits: Sequence[str], val_share: float = HELD_OUT_SHARE
) -> tuple[Catalogue, list[int]]:
    """Return a data set's images, each with its split, and the numbers of those in ``splits``."""
    images = _listed(source)
    if source.split:
        images = Catalogue(replace(image, split=source.split) for image in images)
    elif not any(image.split for image in images):
        images = _split_at_random(images, val_share)
    chosen, unlisted = [], []
    for number, image in enumerate(images):
        if image.split in splits:
            chosen.append(number)
        elif not image.split:
            unlisted.append(image.file_name)
    if unlisted:
        message = "%d captioned images, such as %s, are in no split list"
        log.warning(message, len(unlisted), unlisted[0])
    return images, chosen


def _listed(source: CaptionSet) -> Catalogue:
    """List the caption file's images or, without one, all that the photos or the store have.

    Synthetic scenes are made here. From then on they are a store with edges, and its captions.
    """
    store = Path(str(source.store))
    if source.synthetic:
        return Catalogue(synthetic_set(source.synthetic, store, source.scenes)[1])
    if source.captions:
        return read_catalogue(Path(source.captions), source.skip_corrupt, source.columns)
    ids = find_photos([source.photos]) if source.photos else RegionStore(store, None).ids
    return Catalogue(CaptionedImage(str(i), str(i), numbered=isinstance(i, int)) for i in ids)


def _split_at_random(images: Catalogue, val_share: float) -> Catalogue:
    """Hold out the same images in every run; the test images do not depend on ``val_share``."""
    ids = shuffled(image.image_id for image in images)
    # CIDEr-D is 0 on one image alone, so hold out two wherever there are enough.
    test, val = (
        min(max(math.ceil(share * len(ids)), 2), MAX_HELD_OUT, len(ids) // 3)
        for share in (HELD_OUT_SHARE, val_share)
    )
    held_out = dict.fromkeys([*ids[:test], *ids[2 * test :]][:val], "val")
    held_out |= dict.fromkeys(ids[test : 2 * test], "test")
    return Catalogue(replace(i, split=held_out.get(i.image_id, "train")) for i in images)


def among_photos(
    images: Iterable[CaptionedImage], photos: Mapping[str, Path | None]
) -> list[str | None]:
    """Find each image's id among ``photos``. Either name may have more folders in front."""
    names = [image.file_name for image in images]
    known = ByImage((name, name) for name in dict.fromkeys(names))
    found = {name: key for key, name in known.of_photos(photos, nested=True).items()}
    return [found.get(name) for name in names]


def in_store(images: Iterable[CaptionedImage], store: RegionStore) -> list[int | None]:
    """Find each image's row. ``images`` is read more than once.

    Imported rows go by id, or by file name if that finds more. One image's id may be another's
    name, so the two are never mixed.
    """
    rows = {str(image_id): row for row, image_id in enumerate(store.ids)}
    if not Recipe.of(**store.recipe).imported:
        paths = photo_paths(store.path)
        keys = among_photos(images, {key: paths.get(key) for key in rows})
        return [rows[key] if key else None for key in keys]
    stored = ByImage(rows.items())
    by_id = [stored.get(image.image_id, EXACT) for image in images]
    if None not in by_id:
        return by_id
    by_name = [stored.only(image.file_name, SHORT_ID) for image in images]
    claims = Counter(by_name)
    by_name = [row if claims[row] == 1 else None for row in by_name]
    return min(by_id, by_name, key=lambda found: found.count(None))


def resolved(source: CaptionSet) -> CaptionSet:
    """Check that a data set is complete, and make its paths absolute."""
    if source.synthetic and (source.captions or source.photos):
        raise InputError("a synthetic data set takes no captions or photos; use another --config")
    if not (source.synthetic or source.photos or source.store):
        raise InputError(
            f"{source.captions or 'a data set'}: needs its images too: give --photos or --store"
        )
    for path in (source.captions, source.photos, source.entities, source.boxes):
        if path and not Path(path).exists():
            raise InputError(f"{path}: no such file or folder")
    paths: dict[str, Any] = {key: getattr(source, key) for key in PATH_KEYS}
    paths = {key: path and str(real_path(path)) for key, path in paths.items()}
    return replace(source, **paths)


def given_set(
    captions: str | Path | None = None,
    photos: str | Path | None = None,
    store: str | Path | None = None,
    entities: str | Path | None = None,
    skip_corrupt: bool = False,
    columns: Columns = None,
    boxes: str | Path | None = None,
) -> CaptionSet:
    """Gather what the flags of ``train`` and ``eval``, or their arguments, say of the data."""
    given = zip(PATH_KEYS, (captions, photos, store, entities, boxes), strict=True)
    paths: dict[str, Any] = {key: str(as_path(path)) for key, path in given if path}
    return CaptionSet(**paths, skip_corrupt=skip_corrupt, columns=as_columns(columns) or None)


def with_options(data: list[CaptionSet], given: CaptionSet) -> list[CaptionSet]:
    """Apply ``--entities``, ``--boxes``, ``--skip-corrupt`` and ``--columns`` to each data set."""
    options = ("entities", "boxes", "skip_corrupt", "columns")
    changes = {key: value for key in options if (value := getattr(given, key))}
    return [replace(source, **changes) for source in data]


def with_paths(data: list[CaptionSet], given: CaptionSet) -> CaptionSet:
    """Complete the one data set in ``data`` with the paths given, or replace several with them."""
    if len(data) != 1:
        return given
    paths: dict[str, Any] = {"captions": given.captions or data[0].captions}
    same_photos = (
        given.photos and data[0].photos and real_path(given.photos) == real_path(data[0].photos)
    )
    if given.store or (given.photos and not same_photos):  # a store goes with its own photos
        paths |= {"photos": given.photos, "store": given.store}
    return replace(data[0], **paths)


def has_captions(source: CaptionSet) -> bool:
    return bool(source.captions or source.synthetic)


def with_stores(data: Sequence[CaptionSet], run: Path) -> list[CaptionSet]:
    """Give each data set that names no store one inside the run."""
    return [
        replace(source, store=source.store or str(run / "stores" / str(number)))
        for number, source in enumerate(data)
    ]
