"""Laying out a caption in lines, with its noun phrases on the colours of their boxes."""

import textwrap
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from relgraph.drawing.direction import has_right_to_left, levels, visual_order
from relgraph.drawing.layout import Array
from relgraph.drawing.sheet import Label, Look
from relgraph.text import printable

CAPTION = Look(15, style="italic")
SPACE, LEADING = 0.07, 0.04  # inches, between words and between lines

Span = tuple[int, int, str]  # where a phrase starts and stops in the caption, and its colour


class _Piece(NamedTuple):
    """A word or a phrase that runs in one direction; without a label, a space."""

    label: Label | None
    colour: str
    level: int

    @property
    def width(self) -> float:
        return self.label.size[0] if self.label else SPACE


def place_caption(
    text: str, spans: Sequence[Span], width: float
) -> tuple[list[tuple[Label, Array, str]], float]:
    """Wrap a caption to fit ``width`` inches, with each of its ``spans`` on a colour.

    Returns the labels, each with its centre from the middle of the top, and their whole height.
    """
    if not spans:
        label = _wrapped(text, CAPTION, width)
        placed = [(label, label.size * (0, 0.5), "none")] if label.text else []
        return placed, label.size[1]
    lines: list[list[_Piece]] = [[]]
    for piece in _pieces(text, spans, width):
        if piece.label and sum(other.width for other in lines[-1]) + piece.width > width:
            lines.append([])
        if piece.label or lines[-1]:
            lines[-1].append(piece)
    placed, top = [], 0.0
    for line in filter(None, lines):
        line = line if line[-1].label else line[:-1]
        height = max(piece.label.size[1] for piece in line if piece.label)
        left = -sum(piece.width for piece in line) / 2
        for number in visual_order([piece.level for piece in line]):
            piece = line[number]
            if piece.label:
                centre = np.array([left + piece.width / 2, top + height / 2])
                placed.append((piece.label, centre, piece.colour))
            left += piece.width
        top += height + LEADING
    return placed, top


def _pieces(text: str, spans: Sequence[Span], width: float) -> Iterator[_Piece]:
    """Cut at the ends of phrases, at the spaces outside them, and where the direction changes."""
    plain = CAPTION._replace(style="normal") if has_right_to_left(text) else CAPTION
    plated = plain._replace(padding=(0.04, 0.01), rounding=0.05)
    phrases = {place: span for span in spans for place in range(span[0], span[1])}
    keys = [
        (phrases.get(place), level, place not in phrases and text[place].isspace())
        for place, level in enumerate(levels(text))
    ]
    for (span, level, space), run in groupby(range(len(text)), keys.__getitem__):
        words = "".join(text[place] for place in run)
        if space:
            yield _Piece(None, "none", level)
        elif words.strip():
            label = _wrapped(words, plated if span else plain, width, level % 2 == 1)
            yield _Piece(label, span[2] if span else "none", level)


def _wrapped(text: str, look: Look, width: float, right_to_left: bool | None = None) -> Label:
    text, letters = printable(text), int(width * 9)
    while True:
        label = Label(textwrap.fill(text, letters), look, right_to_left=right_to_left)
        if label.size[0] <= width or letters <= 1:
            return label
        letters = int(0.9 * letters)
