"""Flickr30k Entities: marked-up captions in ``Sentences/``, and boxes in ``Annotations/``."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from relgraph.errors import InputError
from relgraph.files import expecting, read_text
from relgraph.io.annotations import AnnotatedImage, Box, BoxPhrase, voc_box, voc_size, xml_root
from relgraph.io.ids import FLICKR_NUMBER, ByImage
from relgraph.io.reading import Faults
from relgraph.language.parsing import MARKED, Phrase, parse

log = logging.getLogger(__name__)

SPLIT_LISTS = {
    "train": ("train.txt", "flickr_8k.trainimages.txt"),
    "val": ("val.txt", "flickr_8k.devimages.txt"),
    "test": ("test.txt", "flickr_8k.testimages.txt"),
}


@dataclass
class Entity:
    """Something that has boxes, and all that the captions call it. A plural has several boxes."""

    boxes: list[Box] = field(default_factory=list)
    phrases: list[Phrase] = field(default_factory=list)

    @property
    def hull(self) -> Box:
        left, top, right, bottom = zip(*self.boxes, strict=True)
        return min(left), min(top), max(right), max(bottom)


@dataclass
class Scene:
    image_id: str
    size: tuple[float, float] | None
    entities: dict[str, Entity]
    """By chain."""
    triples: list[tuple[str, str, str]]
    """Between chains, once for each caption that says it."""
    sentences: list[str] = field(default_factory=list)
    """The captions, with their markup."""


class SceneFiles:
    """An Entities folder, from which one photo's scene is read at a time."""

    def __init__(self, folder: Path) -> None:
        if not is_entities(folder):
            raise InputError(f"{folder}: is not an Entities folder, with Sentences and Annotations")
        self.sentences = _by_stem(folder, "sentences", "[!.]*.[tT]*")
        self.annotations = _by_stem(folder, "annotations", "[!.]*.[xX]*")
        self._ids = ByImage((key, key) for key in self.sentences if key in self.annotations)

    def id_of(self, photo: str) -> str | None:
        """Find a photo's id here: its name's stem, or the number with which Flickr8k's begin."""
        ways = [(str, lambda name: Path(name).stem), *((ask, key) for key, ask in FLICKR_NUMBER)]
        return self._ids.only(photo, ways)

    def of_photo(self, photo: str) -> Scene | None:
        if (image_id := self.id_of(photo)) is None:
            return None
        with expecting(self.annotations[image_id], "an Entities annotation"):
            return _scene(image_id, self.sentences[image_id], self.annotations[image_id])


def is_entities(folder: Path) -> bool:
    return bool(find_entry(folder, ["sentences"]) and find_entry(folder, ["annotations"]))


def split_list(folder: Path, split: str) -> Path | None:
    return find_entry(folder, SPLIT_LISTS[split])


def read_entities(folder: Path, split: str | None, faults: Faults) -> Iterator[AnnotatedImage]:
    """Read each entity as one box, named by its commonest head noun."""
    for scene in read_scenes(folder, split, faults):
        with faults.at(f"image {scene.image_id}"):
            image, numbers = AnnotatedImage(scene.image_id, size=scene.size), {}
            for chain, entity in scene.entities.items():
                [(name, _)] = Counter(phrase.head for phrase in entity.phrases).most_common(1)
                numbers[chain] = image.add_box(entity.hull, name)
            image.triples = [(numbers[s], p, numbers[o]) for s, p, o in scene.triples]
            image.phrases = [one for line in scene.sentences for one in _phrases(line, numbers)]
            yield image


def _phrases(marked: str, boxes: Mapping[str, int]) -> list[BoxPhrase]:
    """List a caption's phrases that have a box, in the caption without its markup."""
    marked = " ".join(marked.split())
    sentence, end, spans = "", 0, []
    for match in MARKED.finditer(marked):
        chain, _, words = map(str.strip, match.groups())
        sentence, end = sentence + marked[end : match.start()] + words, match.end()
        if words and chain in boxes:
            spans.append((len(sentence) - len(words), len(sentence), boxes[chain]))
    return [BoxPhrase(sentence + marked[end:], *span) for span in spans]


def read_scenes(folder: Path, split: str | None, faults: Faults) -> Iterator[Scene]:
    """Yield the images of ``split``, if the folder has lists of its splits; else all of them."""
    files = SceneFiles(folder)
    for image_id in _ids(folder, split, list(files.sentences)):
        with faults.at(f"image {image_id}"):
            if image_id not in files.annotations:
                raise ValueError("it has sentences, but no file in Annotations")
            yield _scene(image_id, files.sentences[image_id], files.annotations[image_id])


def _by_stem(folder: Path, name: str, pattern: str) -> dict[str, Path]:
    inside = find_entry(folder, [name]) or folder
    return {file.stem: file for file in sorted(inside.glob(pattern))}


def _ids(folder: Path, split: str | None, present: list[str]) -> list[str]:
    if split is None:
        return present
    if listed := split_list(folder, split):
        wanted = ByImage((name, None) for name in read_text(listed).split())
        return [image_id for image_id in present if wanted.matches(image_id, FLICKR_NUMBER)]
    if any(split_list(folder, other) for other in SPLIT_LISTS):
        raise InputError(f"{folder}: has lists of other splits, but no {SPLIT_LISTS[split][0]}")
    message = "%s: has no train.txt, val.txt and test.txt, so all its images count as %s"
    log.warning(message, folder, split)
    return present


def _scene(image_id: str, sentences: Path, annotation: Path) -> Scene:
    root, entities = xml_root(annotation), dict[str, Entity]()
    for item in root.iterfind("object"):
        if (box := item.find("bndbox")) is not None and item.findtext("deleted") != "1":
            for chain in item.iterfind("name"):
                entities.setdefault((chain.text or "").strip(), Entity()).boxes.append(voc_box(box))
    triples, lines = [], [line for line in read_text(sentences).splitlines() if line.strip()]
    for phrases, said in map(parse, lines):
        for phrase in (phrase for phrase in phrases if phrase.chain in entities):
            entities[phrase.chain].phrases.append(phrase)
        triples += [(s.chain, p, o.chain) for s, p, o in said if {s.chain, o.chain} <= {*entities}]
    mentioned = {key: entity for key, entity in entities.items() if entity.phrases}
    return Scene(image_id, voc_size(root), mentioned, triples, lines)


def find_entry(folder: Path, names: Iterable[str]) -> Path | None:
    """Find the first of these that the folder has, in any letter case."""
    found = {path.name.lower(): path for path in sorted(folder.glob("*"))}
    return next((found[name] for name in names if name in found), None)
