"""A contact sheet: photos in a grid, each with its name and a note."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from relgraph.drawing.figure import GREY
from relgraph.drawing.render import FAINT_INK, INK, NO_TEX, Picture, picture_file
from relgraph.drawing.text import (
    TextStyle,
    directed,
    font,
    warn_of_missing_letters,
)
from relgraph.errors import InputError, printable
from relgraph.io.outputs import write_output
from relgraph.io.photos import open_photo

log = logging.getLogger(__name__)

CONTACT_DPI = 130
CELL, GAP, FOOT, HEAD = (360, 270), 16, 46, 56  # pixels


def contact_sheet(
    title: str, cells: Sequence[tuple[str, str, str]], path: Path, overwrite: bool = False
) -> None:
    """Save photos in a grid. ``cells`` has each one's file, if any, its name and a note."""
    columns = min(len(cells), max(5, round(math.sqrt(len(cells)))))
    across, down = CELL[0] + GAP, CELL[1] + FOOT + GAP
    width, height = GAP + columns * across, HEAD + math.ceil(len(cells) / columns) * down
    figure = Picture.of_size(np.array([width, height]) / CONTACT_DPI, CONTACT_DPI)
    axes = figure.add_axes((0, 0, 1, 1), xlim=(0, width), ylim=(height, 0), autoscale_on=False)
    axes.set_axis_off()

    def write(
        x: float, y: float, text: str, room: float, style: TextStyle, colour: str = INK
    ) -> None:
        most, text = int(room / CONTACT_DPI * 72 / (0.64 * style.points)), printable(text)
        text = text if len(text) <= most else f"{text[: most // 2]}…{text[1 - most // 2 :]}"
        axes.text(x, y, directed(text), font=font(style), va="center", color=colour, **NO_TEX)

    write(GAP, HEAD / 2, title, width - 2 * GAP, TextStyle(12, weight="bold"))
    for number, (file, name, note) in enumerate(cells):
        x, y = GAP + number % columns * across, HEAD + number // columns * down
        bottom = y + CELL[1]
        axes.imshow(_thumbnail(file, name), extent=(x, x + CELL[0], bottom, y), aspect="auto")
        write(x, bottom + 0.3 * FOOT, f"{number + 1}. {name}", CELL[0], TextStyle(8.5))
        write(x, bottom + 0.75 * FOOT, note, CELL[0], TextStyle(8.5), FAINT_INK)
    warn_of_missing_letters(axes.texts, path)
    write_output(path, picture_file(figure, path), "sheet", overwrite)


def _thumbnail(file: str, name: str) -> Image.Image:
    try:
        if not file:
            raise InputError(f"{name}: not among the photos")
        return ImageOps.pad(open_photo(file), CELL, color=GREY)
    except InputError as error:
        log.warning("a place on the sheet is empty: %s", error)
        return Image.new("RGB", CELL, GREY)
