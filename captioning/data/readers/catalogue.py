"""Captioned images in a temporary file, so that memory does not grow with their text."""

import json
import weakref
from array import array
from collections.abc import Iterable, Iterator
from operator import attrgetter
from tempfile import SpooledTemporaryFile

from captioning.data.readers.images import CaptionedImage

IN_MEMORY = 2**22  # bytes; a smaller catalogue never touches the disk
_values = attrgetter("image_id", "file_name", "captions", "split", "numbered", "tokens")


class Catalogue:
    """Images in the order of their first mention.

    Indexing and iterating give copies. :meth:`add` and :meth:`edit` give the image itself, and
    changes to it are kept until the next call of any method.
    """

    def __init__(self, images: Iterable[CaptionedImage] = ()) -> None:
        self._file = SpooledTemporaryFile(IN_MEMORY)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._places, self._end = array("q"), 0
        self._numbers: dict[str, int] = {}
        self._open: CaptionedImage | None = None
        for image in images:
            self.add(image)

    def add(self, image: CaptionedImage) -> CaptionedImage:
        """Return the image that has this one's id: an earlier one, or else this one."""
        if known := self.edit(image.image_id):
            return known
        self._write()
        self._numbers[image.image_id], self._open = len(self), image
        self._places.append(0)
        return image

    def edit(self, image_id: str) -> CaptionedImage | None:
        if image_id not in self._numbers:
            return None
        if self._open is None or self._open.image_id != image_id:
            self._open = self[self._numbers[image_id]]
        return self._open

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, number: int) -> CaptionedImage:
        self._write()
        self._file.seek(self._places[number])
        return CaptionedImage(*json.loads(self._file.readline().decode()))

    def __iter__(self) -> Iterator[CaptionedImage]:
        return map(self.__getitem__, range(len(self)))

    def _write(self) -> None:
        if image := self._open:
            self._places[self._numbers[image.image_id]] = self._file.seek(self._end)
            self._end += self._file.write(f"{json.dumps(_values(image))}\n".encode())
            self._open = None
