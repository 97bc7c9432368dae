"""The pictures: a photo with its boxes beside its scene graph, or with a few boxes alone."""

import logging
import math
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure, SubFigure
from matplotlib.patches import FancyArrowPatch, PathPatch, Rectangle
from matplotlib.path import Path as Curve
from PIL import Image
from torch_geometric.data import HeteroData

from relgraph.drawing.layout import Array, Layout, arrange, retrace
from relgraph.drawing.render import Panel, PhotoImage, Picture, picture_file
from relgraph.drawing.tags import place_tags
from relgraph.drawing.text import (
    Label,
    TextStyle,
    missing_letters,
    place_caption,
    warn_of_missing_letters,
)
from relgraph.errors import InputError, printable
from relgraph.files import as_path, buffered, link_target
from relgraph.graph import require_finite
from relgraph.io.fingerprint import require_photo
from relgraph.io.outputs import require_free
from relgraph.io.photos import Photo, open_photo
from relgraph.selection import MAX_SHOWN, TOP, Relation, Summary, summarise

log = logging.getLogger(__name__)

# Light enough for black text, and far enough apart to tell neighbours in the list from each other.
COLOURS = (
    "#ffb000", "#56b4e9", "#ff7f8e", "#4cd3a0", "#c39bff", "#f0e442",
    "#ff8c42", "#7ee8e8", "#f5a9dd", "#a8d84e", "#9db0ff", "#d9b99b",
)  # fmt: skip
WEAK, STRONG = np.array(to_rgb("#b4bac5")), np.array(to_rgb("#343a46"))  # arrows, by score
PANEL_HEIGHT = 5.0  # inches
SUBFIGURE_AREA = 48  # square inches, in a caller's figure
MARGIN, GUTTER = 0.15, 0.35
DPI = 160
GREY = "#eceef1"  # in place of a photo
NODE = TextStyle(13, (0.12, 0.06), 0.13, weight="bold")
TAG = TextStyle(10.5, (0.045, 0.012), 0.02, weight="bold")
PREDICATE = TextStyle(12, (0.03, 0.01), 0.04, slant="italic")


class Look(NamedTuple):
    """How a graph appears elsewhere, for a picture to match. Each has a row for every box."""

    colours: Sequence[int]
    """Numbers among ``COLOURS``, which repeat."""
    centres: Array | None
    """Of the nodes, in inches."""


def draw_graph(
    graph: HeteroData,
    photo: Photo | None = None,
    path: str | Path | None = None,
    *,
    top: int | None = TOP,
    min_score: float | None = None,
    caption: str | None = None,
    figure: Figure | SubFigure | None = None,
    mentions: Sequence[Mapping[str, Any]] = (),
) -> Figure:
    """Draw a photo with its boxes beside its scene graph.

    Args:
        graph: One scene graph.
        photo: A file or a Pillow image; it may be a resized copy of the graph's photo, and any
            other is refused. Without one, the boxes are drawn on grey.
        path: Where to save the picture; the suffix picks the format, such as PNG, SVG or PDF.
        top: How many relations to show at most; ``None`` for all relations and boxes.
        min_score: Leave out guesses that score less. Unset, the unlikely are left out,
            unless ``top`` is ``None``.
        caption: A line of text to put underneath.
        figure: A Matplotlib figure or subfigure to draw in, instead of a new one. The picture is
            scaled to fit, and the whole figure is saved and returned.
        mentions: The caption's noun phrases, as a captioner's ``mentions`` gives them. Each gets
            the colour of its box, which is then always shown.
    """
    path = None if path is None else as_path(path)
    if path and isinstance(photo, str | Path):
        require_free([path], [photo], overwrite=True)
    drawn = _draw(graph, photo, path, top, min_score, caption, mentions, figure)
    if path:
        content = picture_file(drawn, path)
        with buffered(link_target(path)) as file:
            file.write(content)
    return drawn


def graph_picture(graph: HeteroData, photo: Photo | None, path: Path, **options: Any) -> bytes:
    """Return what :func:`draw_graph` would write to ``path``, given the same ``options``."""
    return picture_file(_draw(graph, photo, path, **options), path)


def matching_picture(
    graph: HeteroData, photo: Photo, path: Path, look: Look, **options: Any
) -> tuple[bytes, str]:
    """Return a :func:`graph_picture` of the whole graph, and the letters that it lacks."""
    figure = _draw(graph, photo, path, top=None, look=look, **options)
    texts = [text for panel in figure.axes for text in panel.texts]
    return picture_file(figure, path), missing_letters(texts, path)


def box_picture(
    photo: Image.Image | None,
    size: Sequence[float],
    boxes: Mapping[str, Sequence[float]],
    caption: str,
    path: Path,
) -> bytes:
    """Return the file of a photo with these labelled boxes, in an image of ``size``."""
    pixels, image = np.array(size), photo.copy() if photo else Image.new("RGB", (1, 1), GREY)
    frame, *_ = _share_room(pixels[0] / pixels[1], None, caption=True)
    words, height = place_caption(caption, [], frame[0])
    whole = frame + 2 * MARGIN + (0, height + MARGIN)
    figure = Picture.of_size(whole, DPI)
    panel = Panel(figure, figure.add_gridspec(1, 1)[0], whole, np.full(2, MARGIN), frame)
    _draw_photo(panel, image, list(map(printable, boxes)), [*boxes.values()], pixels, COLOURS)
    below = Panel(figure, figure.add_gridspec(1, 1)[0], whole, np.zeros(2), whole)
    for label, centre, colour in words:
        below.write(label, centre + np.array([whole[0] / 2, frame[1] + 2 * MARGIN]), colour=colour)
    panel.apply_aspect()
    below.apply_aspect()
    warn_of_missing_letters([*panel.texts, *below.texts], path)
    return picture_file(figure, path)


def _draw(
    graph: HeteroData,
    photo: Photo | None,
    path: Path | None,
    top: int | None = TOP,
    min_score: float | None = None,
    caption: str | None = None,
    mentions: Sequence[Mapping[str, Any]] = (),
    figure: Figure | SubFigure | None = None,
    look: Look | None = None,
) -> Figure:
    if not graph["box"].xyxy.isfinite().all():  # no layout would ever fit
        require_finite(graph)
    boxed = [mention for mention in mentions if mention["box"] is not None]
    mentioned = [box for mention in boxed for box in (mention["box"], *mention.get("others", ()))]
    if strays := [box for box in mentioned if not 0 <= box < len(graph["box"].xyxy)]:
        raise InputError(f"a mention names box {strays[0]}, which this graph lacks")
    summary = summarise(graph, top, min_score, mentioned)
    if not summary.complete and (top is None or len(summary.triplets) == MAX_SHOWN < top):
        log.warning("%s: too large to draw in full; its exports have everything", graph.image_id)
    image = Image.new("RGB", (1, 1), GREY) if photo is None else open_photo(photo)
    if photo is not None:
        require_photo(graph, image)
    pixels = np.array(graph["image"].wh[0].tolist())
    grow = max(1, math.sqrt((len(summary.names) + len(summary.triplets)) / 16))
    shape = None if figure is None else figure.bbox.width / figure.bbox.height
    frame, canvas, stacked = _share_room(pixels[0] / pixels[1], shape, bool(caption))
    frame, canvas = grow * frame, grow * canvas

    numbers = summary.numbers
    keys = [look.colours[box] for box in numbers] if look else range(len(numbers))
    colours = [COLOURS[key % len(COLOURS)] for key in keys]
    centres = look.centres[numbers] if look and look.centres is not None else None
    diagram = _Diagram(summary, pixels, canvas, centres)
    if figure is None:  # pictures in a caller's figure keep their spare room, so that they line up
        canvas = diagram.layout.size
    size, corners = _join(np.array([frame, canvas]), stacked)
    spans = [(m["span"][0], m["span"][1], colours[numbers.index(m["box"])]) for m in boxed]
    words, height = place_caption(caption or "", spans, size[0] - 2 * MARGIN)
    whole = size + np.array([0, height + MARGIN if words else 0])
    if figure is None:
        figure = Picture.of_size(whole, DPI)
    cell = figure.add_gridspec(1, 1)[0]
    photo_panel = Panel(figure, cell, whole, corners[0], frame)
    graph_panel = Panel(figure, cell, whole, corners[1], canvas)
    _draw_photo(photo_panel, image, summary.names, summary.boxes, pixels, colours)
    diagram.draw(graph_panel, colours)
    for label, centre, colour in words:
        graph_panel.write(label, centre + size * (0.5, 1) - corners[1], colour=colour)
    photo_panel.apply_aspect()
    graph_panel.apply_aspect()
    warn_of_missing_letters([*photo_panel.texts, *graph_panel.texts], path)
    return figure.canvas.figure


def _share_room(aspect: float, shape: float | None, caption: bool) -> tuple[Array, Array, bool]:
    """Return the sizes of the photo's panel and the graph's, and whether one is above the other.

    ``aspect`` is the photo's width over its height, and ``shape`` that of the room, if it is given.
    """
    frame = np.array([min(max(aspect, 0.4), 2.5), 1])
    if shape is None:
        frame *= PANEL_HEIGHT * min(1, 1.6 / frame[0])
        return frame, np.array([1.2 * PANEL_HEIGHT, max(frame[1], 0.85 * PANEL_HEIGHT)]), False
    shape = min(max(shape, 0.4), 3.5)
    room = np.sqrt(SUBFIGURE_AREA * np.array([shape, 1 / shape])) - (0, 0.4 if caption else 0)
    beside, above = (frame * min(room * share / frame) for share in ((0.52, 1), (1, 0.52)))
    if beside[0] >= above[0]:
        return beside, room - (beside[0] + GUTTER, 0), False
    return above, room - (0, above[1] + GUTTER), True


def _join(sizes: Array, stacked: bool) -> tuple[Array, Array]:
    """Centre two panels on one line; return the size of it all, and their top left corners."""
    axis = int(stacked)
    size = sizes.max(0)
    size[axis] = sizes[:, axis].sum() + GUTTER
    corners = (size - sizes) / 2
    corners[:, axis] = 0, sizes[0, axis] + GUTTER
    return size + 2 * MARGIN, corners + MARGIN


def _draw_photo(
    panel: Panel,
    image: Image.Image,
    names: list[str],
    xyxy: Sequence[Sequence[float]],
    pixels: Array,
    colours: Sequence[str],
) -> None:
    density = max(pixels / panel.inches)  # pixels to the inch
    low, high = (pixels - density * panel.inches) / 2, (pixels + density * panel.inches) / 2
    image.thumbnail((2000, 2000))
    panel.add_image(PhotoImage(panel, image, pixels))
    panel.set(xlim=(low[0], high[0]), ylim=(high[1], low[1]))
    if names:
        boxes = np.clip(xyxy, 0, np.tile(pixels, 2))
        labels = [Label(_wrap(name), TAG) for name in names]
        sizes = np.array([label.size for label in labels])
        tags = place_tags(boxes / density, sizes, np.hstack([low, high]) / density)
        for i, (box, label) in enumerate(zip(boxes, labels, strict=True)):
            layer = 2 - (box[2:] - box[:2]).prod() / pixels.prod() / 2  # small boxes on top
            leader = density * tags.leaders[i]
            for colour, alpha, halo in (("black", 0.35, 1.2), (colours[i], 1, 0)):
                style = {"fill": False, "edgecolor": colour, "alpha": alpha, "zorder": layer}
                panel.stroke(Rectangle(box[:2], *box[2:] - box[:2]), 2 + halo, **style)
                if not np.allclose(*leader):
                    panel.stroke(PathPatch(Curve(leader)), 1.3 + halo, **style)
            centre = density * tags.places[i].reshape(2, 2).mean(0)
            panel.write(label, centre, tags.zoom, colours[i])


class _Diagram:
    """The node-link panel. All predicates from one node to another share an arrow."""

    def __init__(
        self, summary: Summary, pixels: Array, canvas: Array, centres: Array | None
    ) -> None:
        self.nodes, self.labels, self.scores = list[Label](), list[Label](), list[float]()
        if not summary.names:
            self.nodes.append(nothing := Label("no objects found", PREDICATE))
            size = nothing.size + 1
            self.layout = Layout(size[None] / 2, np.empty((0, 2)), np.empty((0, 3, 2)), size, 1)
            return
        pairs: dict[tuple[int, int], dict[str, Relation]] = {}
        for t in summary.triplets:
            pairs.setdefault((t.subject, t.object), {}).setdefault(_wrap(t.predicate), t)
        for i, (name, words) in enumerate(zip(summary.names, summary.attributes, strict=True)):
            loops = pairs.pop((i, i), {}).items()
            lines = [f"↻ {predicate} {_score(t)}".rstrip() for predicate, t in loops]
            self.nodes.append(Label("\n".join([_wrap(name), *lines]), NODE, _attributes(words)))
        for predicates in pairs.values():
            numbers = ", ".join(filter(None, map(_score, predicates.values())))
            self.labels.append(Label("\n".join(predicates), PREDICATE, textwrap.fill(numbers, 18)))
            self.scores.append(max(t.certainty for t in predicates.values()))
        hints = np.array(summary.boxes).reshape(-1, 2, 2).mean(1) / pixels
        self.layout = (arrange if centres is None else retrace)(
            hints if centres is None else centres,
            np.array([node.size for node in self.nodes]),
            np.array(list(pairs), dtype=int).reshape(-1, 2),
            np.array([label.size for label in self.labels]).reshape(-1, 2),
            canvas,
        )

    def draw(self, panel: Panel, colours: list[str]) -> None:
        zoom, paper, shift = self.layout.zoom, "white", (panel.inches - self.layout.size) / 2
        for i, (node, centre) in enumerate(zip(self.nodes, self.layout.nodes, strict=True)):
            panel.write(node, centre + shift, zoom, colours[i] if node.style is NODE else paper)
        for label, centre in zip(self.labels, self.layout.labels, strict=True):
            panel.write(label, centre + shift, zoom, paper)
        strengths = np.clip(self.scores, 0, 1) ** 0.5  # most scores are under a half
        for points, strength in zip(self.layout.arrows, strengths, strict=True):
            curve = Curve(points + shift, [Curve.MOVETO, Curve.CURVE3, Curve.CURVE3])
            arrow = FancyArrowPatch(path=curve, arrowstyle="-|>", joinstyle="miter")
            colour = tuple(WEAK + strength * (STRONG - WEAK))
            panel.stroke(arrow, zoom * (0.4 + 2.2 * strength), color=colour, capstyle="butt")
            panel.lengths.append((arrow.set_mutation_scale, zoom * 13))


def _score(triplet: Relation) -> str:
    """Return a guess's score as text. What a person has stated needs none."""
    return "" if triplet.stated else f"{triplet.score:.2f}"


def _wrap(name: str) -> str:
    return textwrap.fill(name, 18, max_lines=3, placeholder="…")


def _attributes(words: list[str]) -> str:
    """Wrap attributes into at most two short lines, ending with a count of those left out."""
    words = [word if len(word) <= 18 else f"{word[:17]}…" for word in words]
    words = [word.replace(" ", "\N{NO-BREAK SPACE}") for word in words]
    for shown in range(len(words), 0, -1):
        text = ", ".join(words[:shown]) + (f" +{len(words) - shown}" if words[shown:] else "")
        if len(lines := textwrap.wrap(text, 20, break_on_hyphens=False)) <= 2:
            return "\n".join(lines).replace("\N{NO-BREAK SPACE}", " ")
    return ""
