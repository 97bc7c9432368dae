"""Text in pictures: measured labels, wrapped captions, and scripts that run from right to left.

Matplotlib orders and joins the letters of one line, and so does the viewer of an SVG. But the first
guesses each line's direction, and the second takes it to be left to right: :func:`directed` tells
them. Neither can order a line that is drawn in pieces. For that, :func:`levels` and
:func:`visual_order` follow Unicode's bidirectional algorithm (UAX #9), without explicit embeddings.
"""

import logging
import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple
from unicodedata import bidirectional, category

import numpy as np
from matplotlib.font_manager import FontProperties, findfont, findSystemFonts, fontManager, get_font
from matplotlib.text import Text
from matplotlib.textpath import text_to_path

from relgraph.drawing.layout import Array
from relgraph.errors import printable

log = logging.getLogger(__name__)

# One letter for each of Unicode's classes, so that the rules can be patterns; "o" is any neutral.
_CLASSES = {"L": "L", "R": "R", "AL": "A", "EN": "e", "AN": "a", "ES": "+", "ET": "%", "CS": ","}
_CLASSES |= {"NSM": "m", "BN": "m"}
_OPENING = {")": "(", "]": "[", "}": "{"}
# An embedding ends with its line. A mark that closed it would show as a gap in a PDF.
_EMBED = {False: "\u202a", True: "\u202b"}
# For what DejaVu Sans lacks.
FONTS = ("Noto Sans CJK JP", "Microsoft YaHei", "Arial Unicode MS", "WenQuanYi Micro Hei")
STOPS = ".,;:!?…\u3001\u3002\u060c"
SPACE, LEADING = 0.07, 0.04  # inches, between a caption's words and between its lines

Span = tuple[int, int, str]  # where a phrase starts and stops in the caption, and its colour


class TextStyle(NamedTuple):
    """A label's font, and the padding and rounding of its plate in inches."""

    points: float
    padding: tuple[float, float] = (0, 0)
    rounding: float = 0
    weight: Any = "normal"
    slant: Any = "normal"


NOTE = TextStyle(9.5)  # attributes and scores
CAPTION = TextStyle(15, slant="italic")


class Label:
    """Text on a plate, with a lighter ``note`` underneath, and the inches that they take."""

    def __init__(
        self, text: str, style: TextStyle, note: str = "", right_to_left: bool | None = None
    ) -> None:
        if style.slant == "italic" and has_right_to_left(text):  # that face has no Arabic
            style = style._replace(slant="normal")
        text, note = directed(text, right_to_left), directed(note)
        self.text, self.style, self.note = text, style, note
        width, self.text_height = _measure(text, style)
        note_width, self.note_height = _measure(note, NOTE) if note else (0.0, 0.0)
        inner = np.array([max(width, note_width), self.text_height + self.note_height])
        self.size = inner + 2 * np.array(style.padding)


def missing_letters(texts: Iterable[Text], path: Path | None) -> str:
    """Return the letters that no font has; none for an SVG, whose viewer has its own fonts.

    Catching Matplotlib's warning for each letter would not be safe in a thread.
    """
    if path and path.suffix.lower() == ".svg":
        return ""
    letters = list[str]()
    for text in texts:
        missing = [letter for letter in text.get_text() if category(letter) not in ("Cc", "Cf")]
        face = text.get_fontproperties().copy()
        for family in face.get_family():
            if missing:
                face.set_family(family)
                index = get_font(findfont(face)).get_char_index
                missing = [letter for letter in missing if not index(ord(letter))]
        letters += missing
    return "".join(dict.fromkeys(letters))


def warn_of_missing_letters(texts: Iterable[Text], path: Path | None) -> None:
    if letters := missing_letters(texts, path):
        log.warning("%s", font_advice(letters))


def font_advice(letters: str) -> str:
    shown = letters[:12] + "…" * (len(letters) > 12)
    return (
        f"no font here has the letters {shown}; use SVG or, for Chinese, Japanese and Korean, "
        f"install {FONTS[0]} and start again"
    )


@cache
def _fallbacks() -> list[str]:
    """List the ``FONTS`` that are installed, even since Matplotlib made its lasting list."""
    for file in set(findSystemFonts()) - {entry.fname for entry in fontManager.ttflist}:
        with suppress(OSError, RuntimeError, ValueError):  # damaged, or made of bitmaps
            fontManager.addfont(file)
    return [name for name in FONTS if name in fontManager.get_font_names()]


@cache
def font(style: TextStyle) -> FontProperties:
    fonts = ["DejaVu Sans", *_fallbacks(), "sans-serif"]
    return FontProperties(
        family=fonts,
        style=style.slant,
        variant="normal",
        weight=style.weight,
        stretch="normal",
        size=style.points,
    )


def _measure(text: str, style: TextStyle) -> tuple[float, float]:
    """Return the width and height of some text in inches, at any dpi and on any canvas."""
    lines, face = text.split("\n"), font(style)
    widths = [text_to_path.get_text_width_height_descent(line, face, False)[0] for line in lines]
    return max(widths) / 72, len(lines) * 1.18 * style.points / 72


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
    """Cut at the ends of phrases, at the spaces outside them, and where the direction changes.

    A phrase takes the stops that follow it in its direction, or its plate would set them apart.
    """
    plain = CAPTION._replace(slant="normal") if has_right_to_left(text) else CAPTION
    plated = plain._replace(padding=(0.04, 0.01), rounding=0.05)
    phrases = {place: span for span in spans for place in range(span[0], span[1])}
    depths = levels(text)
    for place in range(1, len(text)):
        if text[place] in STOPS and place - 1 in phrases and depths[place] == depths[place - 1]:
            phrases.setdefault(place, phrases[place - 1])
    keys = [
        (phrases.get(place), level, place not in phrases and text[place].isspace())
        for place, level in enumerate(depths)
    ]
    for (span, level, space), run in groupby(range(len(text)), keys.__getitem__):
        words = "".join(text[place] for place in run)
        if space:
            yield _Piece(None, "none", level)
        elif words.strip():
            label = _wrapped(words, plated if span else plain, width, level % 2 == 1)
            yield _Piece(label, span[2] if span else "none", level)


def _wrapped(text: str, style: TextStyle, width: float, right_to_left: bool | None = None) -> Label:
    text, letters = printable(text), int(width * 9)
    while True:
        label = Label(textwrap.fill(text, letters), style, right_to_left=right_to_left)
        if label.size[0] <= width or letters <= 1:
            return label
        letters = int(0.9 * letters)


def has_right_to_left(text: str) -> bool:
    return bool(re.search("[RAa]", _classes(text)))


def _is_right_to_left(text: str) -> bool:
    """Whether a paragraph runs from right to left, which its first letter decides."""
    return bool(re.match("[^LRA]*[RA]", _classes(text)))


def directed(text: str, right_to_left: bool | None = None) -> str:
    """Put an invisible mark of the text's direction on each line whose order depends on that."""
    right_to_left = _is_right_to_left(text) if right_to_left is None else right_to_left
    lines = text.split("\n")
    for number, line in enumerate(lines):
        in_doubt = right_to_left or has_right_to_left(line)
        if in_doubt and not re.fullmatch("[RA]([^L]*[RAm])?|", _classes(line)):
            lines[number] = _EMBED[right_to_left] + line
    return "\n".join(lines)


def levels(text: str) -> list[int]:
    """Return each character's depth in a paragraph: odd where text runs right to left."""
    base = "R" if _is_right_to_left(text) else "L"
    kinds = base + _classes(text)
    kinds = re.sub("([^m])m+", lambda run: run[1] * len(run[0]), kinds)  # W1: accents
    kinds = re.sub("A[^LRA]*", lambda run: run[0].replace("e", "a"), kinds)  # W2
    kinds = kinds.replace("A", "R")
    kinds = re.sub("(?<=a),(?=a)", "a", re.sub("(?<=e)[+,](?=e)", "e", kinds))  # W4: in a number
    kinds = re.sub("%*e[e%]*", lambda run: "e" * len(run[0]), kinds)  # W5
    kinds = re.sub("[+%,]", "o", kinds)
    kinds = re.sub("L[^LR]*", lambda run: run[0].replace("e", "L"), kinds)  # W7
    sides = _with_brackets(" " + text, re.sub("[ea]", "R", kinds), base) + base
    sides = re.sub(  # N1 and N2: neutrals
        "(?<=(.))o+(?=(.))", lambda run: (run[1] if run[1] == run[2] else base) * len(run[0]), sides
    )
    depth = {"L": 2 if base == "R" else 0, "R": 1}
    pairs = zip(kinds[1:], sides[1:-1], strict=True)
    return [2 if kind in "ea" else depth[side] for kind, side in pairs]


def visual_order(depths: Sequence[int]) -> list[int]:
    """Return the numbers of a line's pieces from left to right, given their :func:`levels`."""
    order = list(range(len(depths)))
    for level in range(max(depths, default=0), 0, -1):
        runs = groupby(order, [depth >= level for depth in depths].__getitem__)
        order = [number for deep, run in runs for number in list(run)[:: -1 if deep else 1]]
    return order


def _with_brackets(text: str, sides: str, base: str) -> str:
    """Give both brackets of each pair one direction (rule N0)."""
    opened, pairs = list[int](), []
    for place, character in enumerate(text):
        if character in _OPENING.values():
            opened.append(place)
        elif starts := [start for start in opened if text[start] == _OPENING.get(character)]:
            pairs.append((starts[-1], place))
            del opened[opened.index(starts[-1]) :]
    result = list(sides)
    for start, end in sorted(pairs):
        if inside := set(result[start:end]) - {"o"}:
            before = "".join(result[:start]).rstrip("o")[-1]
            result[start] = result[end] = base if base in inside else before
    return "".join(result)


def _classes(text: str) -> str:
    return "".join(_CLASSES.get(bidirectional(character), "o") for character in text)
