"""Text that runs from right to left, such as Hebrew and Arabic, alone or among other text.

Matplotlib orders and joins the letters of one line, and so does the viewer of an SVG. But the first
guesses each line's direction, and the second takes it to be left to right: :func:`directed` tells
them. Neither can order a line that is drawn in pieces. For that, :func:`levels` and
:func:`visual_order` follow Unicode's bidirectional algorithm (UAX #9), without explicit embeddings.
"""

import re
from collections.abc import Sequence
from itertools import groupby
from unicodedata import bidirectional

# One letter for each of Unicode's classes, so that the rules can be patterns; "o" is any neutral.
_CLASSES = {"L": "L", "R": "R", "AL": "A", "EN": "e", "AN": "a", "ES": "+", "ET": "%", "CS": ","}
_CLASSES |= {"NSM": "m", "BN": "m"}
_OPENING = {")": "(", "]": "[", "}": "{"}
# An embedding ends with its line. A mark that closed it would show as a gap in a PDF.
_EMBED = {False: "\u202a", True: "\u202b"}


def has_right_to_left(text: str) -> bool:
    return bool(re.search("[RAa]", _classes(text)))


def is_right_to_left(text: str) -> bool:
    """A paragraph has the direction of its first letter."""
    return bool(re.match("[^LRA]*[RA]", _classes(text)))


def directed(text: str, right_to_left: bool | None = None) -> str:
    """The text with an invisible mark of its direction on each line whose look depends on that."""
    right_to_left = is_right_to_left(text) if right_to_left is None else right_to_left
    lines = text.split("\n")
    for number, line in enumerate(lines):
        in_doubt = right_to_left or has_right_to_left(line)
        if in_doubt and not re.fullmatch("[RA]([^L]*[RAm])?|", _classes(line)):
            lines[number] = _EMBED[right_to_left] + line
    return "\n".join(lines)


def levels(text: str) -> list[int]:
    """Each character's depth of embedding in a paragraph: odd where text runs right to left."""
    base = "R" if is_right_to_left(text) else "L"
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
    """The numbers of a line's pieces from left to right, given their :func:`levels`."""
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
