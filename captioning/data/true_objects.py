"""Which objects a photo really has, by its true boxes and its reference captions."""

from collections.abc import Collection, Iterable
from functools import cached_property
from pathlib import Path

from captioning.data.tokenizer import caption_words
from relgraph.errors import InputError
from relgraph.language.coco import names_of_class
from relgraph.language.english import plain_name, singular_name
from relgraph.language.names import listed_number
from relgraph.language.parsing import said_names
from relgraph.regions.own_boxes import OwnBoxes


class TrueObjects:
    """The classes of each photo's boxes, from a file that marks every object of its classes."""

    def __init__(self, path: Path, photos: dict[str, Path]) -> None:
        boxes = OwnBoxes([path], photos)
        self.classes = list(map(plain_name, boxes.classes))
        self.of_photo: dict[str, set[str]] = {}
        for name, entry in boxes.found.items():
            if entry.fault:
                raise InputError(f"{name}: in {entry.file}, {entry.fault}")
            self.of_photo[name] = {self.classes[label] for label in entry.labels}
        self._meant: dict[str, set[str]] = {}

    @cached_property
    def names(self) -> Collection[str]:
        """The classes that a parser has to be told of."""
        return {name for name in self.classes if listed_number(name) is None}

    def meant_by(self, name: str) -> set[str]:
        """Return the classes that a caption's name may mean: "van" a car or a truck, "sky" none."""
        if name not in self._meant:
            number, stem = listed_number(name), singular_name(name)
            alike = {c for c in self.classes if number in names_of_class(c)[1]}
            self._meant[name] = alike | {c for c in self.classes if singular_name(c) == stem}
        return self._meant[name]

    def mentioned(self, caption: str) -> list[set[str]]:
        """List the classes that each of a caption's objects may be, for those that have any."""
        said = said_names(caption_words(caption, self.names), self.names)
        return list(filter(None, map(self.meant_by, said)))

    def present(self, photo: str, references: Iterable[str]) -> set[str]:
        """Return the classes that have a box in a photo, or that a reference names."""
        named = (classes for text in references for classes in self.mentioned(text))
        return self.of_photo[photo].union(*named)
