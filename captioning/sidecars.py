"""Writing a caption beside its photo, where photo managers and training tools look for it."""

import logging
import os
import re
from collections import Counter
from functools import cache
from pathlib import Path
from typing import Literal
from xml.sax.saxutils import escape

from torch_geometric.data import HeteroData

from relgraph.errors import InputError
from relgraph.files import link_target, write_text
from relgraph.io.ids import SUFFIXES
from relgraph.language.sentences import as_sentences

log = logging.getLogger(__name__)

Format = Literal["txt", "xmp"]

XMP = """<?xpacket begin="\ufeff" id="W5M0MpCehiHzreSzNTczkc9d"?>
<x:xmpmeta xmlns:x="adobe:ns:meta/" x:xmptk="relgraph">
 <rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">
  <rdf:Description rdf:about="" xmlns:dc="http://purl.org/dc/elements/1.1/">
   <dc:description><rdf:Alt><rdf:li xml:lang="x-default">{}</rdf:li></rdf:Alt></dc:description>
  </rdf:Description>
 </rdf:RDF>
</x:xmpmeta>
<?xpacket end="w"?>
"""


class Sidecars:
    """Writes ``a.txt`` or ``a.jpg.xmp`` for ``a.jpg``. One that exists is the user's.

    With ``overwrite`` it is replaced, but for XMP that holds more than a caption, such as ratings.
    """

    def __init__(self, kind: Format, overwrite: bool = False) -> None:
        self.kind, self.overwrite = kind, overwrite
        self._stems = cache(_photo_stems)
        self.written, self.kept = 0, list[Path]()

    def path(self, photo: Path) -> Path:
        name = f"{photo.stem}.txt" if self.kind == "txt" else f"{photo.name}.xmp"
        return photo.absolute().with_name(name)

    def write(self, graph: HeteroData, caption: str, broken: dict[str, str]) -> None:
        """Write the sidecar of a graph's photo, or note in ``broken`` why it cannot have one."""
        try:
            if not (photo := getattr(graph, "photo", "")):
                raise InputError(f"{graph.image_id}: gets no sidecar, since its photo is not known")
            self._write(Path(photo), as_sentences(caption))
        except (InputError, OSError) as error:
            broken[f"sidecar of {graph.image_id}"] = str(error)

    def report(self) -> None:
        log.info("wrote %d sidecars", self.written)
        if self.kept:
            log.warning(
                "kept %d sidecars that were there, such as %s", len(self.kept), self.kept[0]
            )

    def _write(self, photo: Path, text: str) -> None:
        path = self.path(photo)
        if self.kind == "txt" and self._stems(path.parent)[photo.stem] > 1:
            raise InputError(f"{path}: would serve two photos; rename one, or use --sidecar xmp")
        # Some programs call it a.xmp, and would take a new a.jpg.xmp in its place.
        stems, suffixes = (path.stem, photo.stem), (self.kind, self.kind.upper())
        names = (f"{stem}.{suffix}" for stem in stems for suffix in suffixes)
        existing = next(filter(os.path.lexists, map(path.with_name, names)), None)
        if existing and not (self.overwrite and self._is_only_a_caption(existing)):
            self.kept.append(existing)
            return
        content = f"{text}\n" if self.kind == "txt" else XMP.format(escape(text))
        write_text(link_target(existing or path), content)
        self.written += 1

    def _is_only_a_caption(self, path: Path) -> bool:
        if self.kind == "txt":
            return True
        pattern = "[^<]*".join(map(re.escape, XMP.split("{}")))
        return bool(re.fullmatch(pattern.encode(), path.read_bytes().replace(b"\r", b"")))


def _photo_stems(folder: Path) -> Counter[str]:
    return Counter(file.stem for file in folder.iterdir() if file.suffix.lower() in SUFFIXES)
