"""Reading what a user has marked in their photos, from any graph, relation or box files."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from relgraph.digests import content_hash
from relgraph.errors import InputError, quoted_list
from relgraph.io.annotations import AnnotatedImage, four_numbers
from relgraph.io.fingerprint import Identity, find_copies, fingerprint
from relgraph.io.outputs import without_pictures
from relgraph.io.photos import find_photos, full_size, open_named
from relgraph.language.english import plain_name
from relgraph.language.names import listed_number
from relgraph.regions.box_files import NOT_OBJECTS, PhotoBoxes
from relgraph.regions.own_boxes import OwnBoxes
from relgraph.relations.annotations import image_digests
from relgraph.runs.folder import photo_digest

log = logging.getLogger(__name__)

MIN_PHOTOS, MAX_PHOTOS = 2, 1000
MAX_UNSEEN_SHARE = 0.1
MAX_WORDS = 200  # of names, and of predicates


@dataclass(eq=False)
class LabelledPhoto:
    """What a person has stated of a photo. The fields from ``label`` on are an ``Example``'s."""

    image_id: str
    path: Path
    identity: Identity
    digests: set[str]
    """What scoring knows it by."""
    shares: Tensor
    """The boxes, as shares of the photo."""
    label: Tensor
    triplets: Tensor
    guessed_pairs: Tensor
    complete: bool


@dataclass
class Labels:
    photos: list[LabelledPhoto]
    names: list[str]
    predicates: list[str]
    relates: bool
    """Whether the files can hold relations, so that a complete photo without any has none."""

    @property
    def is_open_ended(self) -> bool:
        """Whether further photos are likely to have everyday things that these lack.

        By Good and Turing's estimate, they are if many boxes have a name that one photo alone has.
        """
        counts = torch.stack([p.label.bincount(minlength=len(self.names)) for p in self.photos])
        listed = torch.tensor([listed_number(plain_name(n)) is not None for n in self.names])
        once = listed & (counts.count_nonzero(0) == 1)
        return bool(counts[:, once].sum() > MAX_UNSEEN_SHARE * counts.sum())


def read_labels(paths: Sequence[Path], among: Sequence[Path] | Mapping[str, Path]) -> Labels:
    """Read the labels of some folders' photos, or of photos by id. Guesses are left out."""
    files = among if isinstance(among, Mapping) else without_pictures(find_photos(among))
    boxes = OwnBoxes(paths, files, to_learn=True)
    where = f"{paths[0]} and others" if paths[1:] else paths[0]
    entries = {key: e for key, e in boxes.found.items() if e.fault or _stated(e) or _is_empty(e)}
    if unmarked := [key for key in files if key not in entries]:
        message = "leaving out the photos in which no person has marked a box: %d, such as %s"
        log.info(message, len(unmarked), unmarked[0])
    if len(entries) > MAX_PHOTOS:
        raise InputError(
            f"{where}: labels {len(entries):,} photos, and the limit is {MAX_PHOTOS:,}; give "
            "--photos a part of them, or train on all with `relgraph train --init starter`"
        )
    names = _spellings(boxes.classes[e.labels[n]] for e in entries.values() for n in _stated(e))
    predicates = _spellings(word for e in entries.values() for _, word, _ in e.triples)
    for kind, words in ("names", names), ("predicates", predicates):
        if len(words) > MAX_WORDS:
            raise InputError(f"{where}: has {len(words):,} {kind}, and the limit is {MAX_WORDS}")

    photos = [_photo(key, files[key], boxes, names, predicates) for key in entries]
    photos = _without_copies(photos)
    if (complete := sum(photo.complete for photo in photos)) < MIN_PHOTOS or not names:
        raise InputError(
            f"{where}: teaching needs {MIN_PHOTOS} photos in which everything is marked, and there "
            f"{'is' if complete == 1 else 'are'} {complete if names else 0}. In the studio, press "
            'Accept; in a graph file, set "reviewed": true, and "stated": true in every box. In '
            "other files, a box with a score is a model's guess"
        )
    if partial := len(photos) - complete:
        log.info("photos that are partly reviewed, where only what is stated counts: %d", partial)
    _warn_of_shared_pairs(photos)
    relates = any(entry.reviewed is not None for entry in entries.values())
    return Labels(photos, list(names.values()), list(predicates.values()), relates)


def _is_empty(entry: PhotoBoxes) -> bool:
    """Whether a person has said that a photo has nothing. A list may name photos not yet done."""
    return bool(entry.reviewed and entry.is_graph and not entry.boxes)


def _stated(entry: PhotoBoxes) -> list[int]:
    """List the boxes that a person drew or accepted, or has put in a relation."""
    related = {box for subject, _, obj in entry.triples for box in (subject, obj)}
    return [box for box, stated in enumerate(entry.stated) if stated or box in related]


def _spellings(words: Iterable[str]) -> dict[str, str]:
    """Return each word's commonest spelling, by its plain form, in the order of the alphabet."""
    counts = defaultdict[str, Counter[str]](Counter)
    for word in words:
        counts[plain_name(word)][" ".join(word.split())] += 1
    return {key: max(sorted(counts[key]), key=counts[key].__getitem__) for key in sorted(counts)}


def _photo(
    image_id: str,
    path: Path,
    boxes: OwnBoxes,
    names: Mapping[str, str],
    predicates: Mapping[str, str],
) -> LabelledPhoto:
    entry, photo = boxes.found[image_id], open_named(image_id, path)
    xyxy = boxes(image_id, photo).xyxy
    kept = {old: new for new, old in enumerate(_stated(entry))}
    label = [list(names).index(plain_name(boxes.classes[entry.labels[box]])) for box in kept]
    triplets = {
        (kept[s], list(predicates).index(plain_name(p)), kept[o]) for s, p, o in entry.triples
    }
    guessed = [(kept[s], kept[o]) for s, o in entry.guessed_pairs if s in kept and o in kept]
    unread = any(kind not in NOT_OBJECTS for kind, _ in entry.left_out)  # such as a crowd
    listed = AnnotatedImage(entry.image_id or image_id, list(map(four_numbers, entry.boxes)))
    listed.file_name, listed.fingerprint = image_id, entry.fingerprint
    return LabelledPhoto(
        image_id,
        path,
        identity := Identity(content_hash(path), fingerprint(photo)),
        image_digests(listed, None) | {photo_digest(identity.digest)},
        xyxy[list(kept)] / torch.tensor(full_size(photo)).tile(2),
        torch.tensor(label, dtype=torch.long),
        torch.tensor(sorted(triplets), dtype=torch.long).view(-1, 3),
        torch.tensor(guessed, dtype=torch.long).view(-1, 2),
        entry.reviewed is not False and len(kept) == len(entry.boxes) and not unread,
    )


def _without_copies(photos: Sequence[LabelledPhoto]) -> list[LabelledPhoto]:
    """Keep the best marked copy of each photo, or another would be scored as held out.

    They are ordered by their content, so that no file's name or order sways what is learnt.
    """
    kept: dict[Identity, LabelledPhoto] = {}
    for photo in sorted(photos, key=lambda p: (not p.complete, -len(p.label), p.identity)):
        if not find_copies([photo.identity], list(kept)):
            kept[photo.identity] = photo
    if copies := [photo.image_id for photo in photos if photo not in kept.values()]:
        log.warning("leaving out copies of other photos: %s", quoted_list(copies))
    return [kept[identity] for identity in sorted(kept)]


def _warn_of_shared_pairs(photos: Sequence[LabelledPhoto]) -> None:
    ends = (photo.triplets[:, ::2].tolist() for photo in photos)
    if extra := sum(len(pairs) - len(set(map(tuple, pairs))) for pairs in ends):
        log.warning(
            "a graph gives two boxes one predicate, so recall cannot reach 100%%: triplets whose "
            "boxes have another too: %d",
            extra,
        )
