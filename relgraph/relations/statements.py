"""Keeping only what people stated or accepted, of graph files that also hold a model's guesses."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from relgraph.io.relations import AnnotatedImage

log = logging.getLogger(__name__)


@dataclass
class PartlyStated(AnnotatedImage):
    """An image without its guessed relations."""

    guessed_pairs: list[tuple[int, int]] = field(default_factory=list)
    """Their boxes. No one has said whether these are related."""


class Statements:
    """Filters a model's guesses out of annotated images, and counts them."""

    def __init__(self) -> None:
        self.guesses = self.unreviewed = 0

    def filter(self, images: Iterable[AnnotatedImage]) -> Iterator[AnnotatedImage]:
        for image in images:
            if image.guesses:
                self.guesses += len(image.guesses)
                image = _without_guesses(image)
                self.unreviewed += bool(image.triples) and not image.reviewed
            yield image

    def report(self) -> None:
        if self.guesses:
            log.warning("%s", self.remark().removeprefix(". "))
        if self.unreviewed:
            log.warning(
                "%d graphs are not reviewed, so only the boxes of their stated relations count",
                self.unreviewed,
            )

    def remark(self) -> str:
        """What to add to the message that no relation is left."""
        if not self.guesses:
            return ""
        return (
            f". Left out {self.guesses} relations that are a model's guesses; accept or correct "
            'them in `captioning studio`, or set "stated": true in their files'
        )


def _without_guesses(image: AnnotatedImage) -> PartlyStated:
    """Until a graph is reviewed, only the boxes of its stated relations have been looked at."""
    stated = [triple for n, triple in enumerate(image.triples) if n not in image.guesses]
    guessed = [image.triples[n] for n in sorted(image.guesses)]
    related = sorted({box for subject, _, obj in stated for box in (subject, obj)})
    kept = range(len(image.boxes)) if image.reviewed and stated else related
    new = {old: number for number, old in enumerate(kept)}
    changes: dict[str, Any] = {
        "boxes": [image.boxes[box] for box in kept],
        "labels": [image.labels[box] for box in kept],
        "triples": [(new[s], predicate, new[o]) for s, predicate, o in stated],
        "attributes": {new[box]: words for box, words in image.attributes.items() if box in new},
        "guesses": set(),
        "guessed_pairs": [(new[s], new[o]) for s, _, o in guessed if s in new and o in new],
    }
    return PartlyStated(**vars(image) | changes)
