"""Joining caption files with their stored graphs, and splitting them."""

import logging
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path, PurePosixPath

from torch_geometric.data import HeteroData

from captioning.config import CaptionSet
from captioning.data.readers import CaptionedImage, read_captions
from captioning.data.synthetic import synthetic_set
from captioning.data.tokenizer import tokenize
from relgraph.errors import InputError
from relgraph.io.photos import find_photos
from relgraph.io.store import RegionStore, require_recipe
from relgraph.labelling.stores import label_store
from relgraph.regions.config import RegionConfig
from relgraph.regions.extraction import extract
from relgraph.relations.labeller import MotifsLabeller
from relgraph.splits import fingerprint, shuffled

log = logging.getLogger(__name__)

HELD_OUT_SHARE = 0.05
HELD_OUT_MOST = 5000


@dataclass(slots=True)
class Example:
    image: CaptionedImage
    store: RegionStore
    row: int

    def graph(self) -> HeteroData:
        return self.store.get(self.row)

    def words(self) -> list[list[str]]:
        """Each caption's words: the file's own tokens, where it has them."""
        return self.image.tokens or [tokenize(text) for text in self.image.captions]

    def fingerprint(self) -> str:
        """Recognises this image and its captions, in whatever file they turn up."""
        return fingerprint([PurePosixPath(self.image.file_name).name, sorted(self.image.captions)])


def graphs_of(examples: Sequence[Example]) -> list[HeteroData]:
    return [example.graph() for example in examples]


def resolved(source: CaptionSet) -> CaptionSet:
    """Check that a data set is complete, and make its paths absolute."""
    if source.synthetic:
        if source.captions or source.photos:
            raise InputError(
                "a synthetic data set takes no captions or photos; use another --config"
            )
    elif not source.photos and not source.store:
        raise InputError(
            f"{source.captions or 'a data set'}: needs its images too: give --photos or --store"
        )
    for path in (source.captions, source.photos):
        if path and not Path(path).exists():
            raise InputError(f"{path}: no such file or folder")
    captions, photos, store = (
        path and str(Path(path).resolve())
        for path in (source.captions, source.photos, source.store)
    )
    return replace(source, captions=captions, photos=photos, store=store)


def with_stores(data: Sequence[CaptionSet], run: Path) -> list[CaptionSet]:
    """Give each data set that names no store one inside the run."""
    return [
        replace(source, store=source.store or str(run / "stores" / str(number)))
        for number, source in enumerate(data)
    ]


def synthetic_examples(source: CaptionSet, splits: Sequence[str]) -> list[Example]:
    scenes, images = synthetic_set(source.synthetic or 0, Path(str(source.store)))
    return _join(_select(images, source.split, splits), scenes, "synthetic scenes")


def real_examples(
    source: CaptionSet,
    splits: Sequence[str],
    regions: RegionConfig,
    labeller: MotifsLabeller,
) -> list[Example]:
    """The images of ``splits``, after extracting and labelling those that are not stored yet."""
    images = _select(_listed(source), source.split, splits)
    if not images:
        return []
    store = Path(str(source.store))
    usable = None
    if source.photos:
        photos = find_photos([source.photos])
        wanted = {key: photos[key] for key in _match(images, photos) if key is not None}
        if not wanted:
            raise InputError(
                f"{source.photos}: has none of the photos in {source.captions}, "
                f"such as {images[0].file_name}"
            )
        broken = extract(wanted, store, regions)
        for message in broken.values():
            log.warning("skipping %s", message)
        # The store may hold older rows of photos that are now gone or broken.
        usable = wanted.keys() - broken.keys()
    require_recipe(store, asdict(regions))
    return _join(images, label_store(store, labeller), str(source.captions), usable)


def _listed(source: CaptionSet) -> list[CaptionedImage]:
    """The caption file's images or, without one, all that the photos or the store have."""
    if source.captions:
        return read_captions(Path(source.captions))
    ids = (
        find_photos([source.photos]) if source.photos else RegionStore(str(source.store), None).ids
    )
    return [CaptionedImage(str(image_id), str(image_id)) for image_id in ids]


def _select(
    images: list[CaptionedImage], forced: str | None, splits: Sequence[str]
) -> list[CaptionedImage]:
    if forced:
        for image in images:
            image.split = forced
    elif not any(image.split for image in images):
        ids = shuffled(image.image_id for image in images)
        # CIDEr-D is 0 on one image alone, so hold out two wherever there are enough.
        held = min(max(math.ceil(HELD_OUT_SHARE * len(ids)), 2), HELD_OUT_MOST, len(ids) // 3)
        held_out = dict.fromkeys(ids[:held], "val") | dict.fromkeys(ids[held : 2 * held], "test")
        for image in images:
            image.split = held_out.get(image.image_id, "train")
    if unlisted := [image.file_name for image in images if not image.split]:
        log.warning(
            "%d captioned images, such as %s, are in no split list", len(unlisted), unlisted[0]
        )
    return [image for image in images if image.split in splits]


def _match(images: Sequence[CaptionedImage], ids: Iterable[str]) -> list[str | None]:
    """Each image's id among ``ids``: its file name, or the only such name in a subfolder."""
    names = {key: PurePosixPath(key).name for key in ids}
    counts = Counter(names.values())
    known = {name: key for key, name in names.items() if counts[name] == 1}
    known |= {key: key for key in names}
    return [known.get(image.file_name) for image in images]


def _join(
    images: Sequence[CaptionedImage], store: RegionStore, name: str, usable: set[str] | None = None
) -> list[Example]:
    rows = {
        image_id: row
        for row, image_id in enumerate(store.ids)
        if usable is None or image_id in usable
    }
    keys = _match(images, rows)
    missing = [image.file_name for image, key in zip(images, keys, strict=True) if key is None]
    if missing and len(missing) == len(images):
        raise InputError(f"{store.path}: has none of the images in {name}, such as {missing[0]}")
    if missing:
        log.warning(
            "%s: leaving out %d of %d images that have no regions, such as %s",
            name,
            len(missing),
            len(images),
            missing[0],
        )
    return [
        Example(image, store, rows[key])
        for image, key in zip(images, keys, strict=True)
        if key is not None
    ]
