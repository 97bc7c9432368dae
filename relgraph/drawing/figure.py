"""The picture: a photo with its boxes, beside the node-link graph, in shared colours."""

import logging
import math
import textwrap
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.font_manager import get_font_names
from matplotlib.patches import FancyArrowPatch, Rectangle
from matplotlib.path import Path as Curve
from matplotlib.patheffects import withStroke
from matplotlib.text import Text
from matplotlib.transforms import Bbox
from PIL import Image
from torch_geometric.data import HeteroData

from relgraph.drawing.layout import Array, layout
from relgraph.drawing.summary import MAX_SHOWN, TOP, Summary, summarise
from relgraph.errors import InputError
from relgraph.io.export import printable
from relgraph.io.files import atomic
from relgraph.io.photos import Photo, open_photo

log = logging.getLogger(__name__)

# Light enough for black text, and far enough apart to tell neighbours in the list from each other.
COLOURS = (
    "#ffb000", "#56b4e9", "#ff7f8e", "#4cd3a0", "#c39bff", "#f0e442",
    "#ff8c42", "#7ee8e8", "#f5a9dd", "#a8d84e", "#9db0ff", "#d9b99b",
)  # fmt: skip
INK = "#23272f"
PANEL = 5.0  # inches: the height of both halves
MARGIN = 0.15
DPI = 160
MAX_ZOOM = 1.35  # a small graph is enlarged to fill its half
FONTS = ("Noto Sans CJK JP", "Microsoft YaHei", "Arial Unicode MS")  # for what DejaVu Sans lacks


def draw_graph(
    graph: HeteroData,
    photo: Photo | None = None,
    path: str | Path | None = None,
    *,
    top: int | None = TOP,
    caption: str | None = None,
) -> Figure:
    """Draw a photo with its boxes beside its scene graph.

    Args:
        graph: One scene graph.
        photo: A file or a Pillow image; it may be a resized copy of the graph's photo. Without
            one, the boxes are drawn on grey.
        path: Where to save the picture; the suffix picks the format, such as PNG, SVG or PDF.
        top: How many of the strongest relations to show; ``None`` for all relations and boxes.
        caption: A line of text to put underneath.
    """
    summary = summarise(graph, top)
    if not summary.complete and (top is None or len(summary.triplets) == MAX_SHOWN < top):
        log.warning("%s: too large to draw in full; its exports have everything", graph.image_id)
    image = Image.new("RGB", (1, 1), "#eceef1") if photo is None else open_photo(photo)
    width, height = graph["image"].wh[0].tolist()
    grow = max(1, math.sqrt((len(summary.names) + len(summary.triplets)) / 14))
    photo_width = PANEL * grow * min(max(width / height, 0.4), 1.6)
    canvas = np.array([1.15, 1]) * PANEL * grow
    total = photo_width + canvas[0] + 4 * MARGIN
    lines = textwrap.wrap(printable(caption or ""), int(total * 8))
    foot = MARGIN + (0.1 + 0.3 * len(lines) if lines else 0)
    size = np.array([total, foot + canvas[1] + MARGIN])

    with _plain_text(own_fonts=Path(path or "").suffix.lower() == ".svg"):
        figure = Figure(figsize=tuple(size), dpi=DPI, facecolor="white")
        FigureCanvasAgg(figure)
        left, right = (
            figure.add_axes(tuple(np.array([x, foot, w, canvas[1]]) / np.tile(size, 2)))
            for x, w in ((MARGIN, photo_width), (photo_width + 3 * MARGIN, canvas[0]))
        )
        _draw_photo(left, image, summary, width, height)
        _draw_nodes(right, summary, np.array([width, height]), canvas)
        if lines:
            figure.text(0.5, foot / 2 / size[1], "\n".join(lines), **_style(15, style="italic"))
        if path is not None:
            _save(figure, Path(path))
    return figure


@contextmanager
def _plain_text(own_fonts: bool) -> Iterator[None]:
    """Names are never read as TeX, and stay text in SVG and PDF.

    Letters that no font has get one warning, unless the viewer will use its ``own_fonts``.
    """
    fonts = ["DejaVu Sans", *(font for font in FONTS if font in get_font_names()), "sans-serif"]
    settings: Any = {"text.parse_math": False, "text.usetex": False, "font.family": fonts}
    settings |= {"svg.fonttype": "none", "pdf.fonttype": 42}
    with rc_context(settings), warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", "Glyph")
        yield
    for message in {str(warning.message) for warning in caught}:
        if not message.startswith("Glyph"):
            log.warning(message)
    if not own_fonts and any(str(warning.message).startswith("Glyph") for warning in caught):
        log.warning("no font here has all these letters; install %s, or use SVG", FONTS[0])


def _save(figure: Figure, path: Path) -> None:
    if path.suffix[1:].lower() not in figure.canvas.get_supported_filetypes():
        raise InputError(f"{path}: cannot write a picture of this type; use .png, .svg or .pdf")
    with atomic(path) as temporary:
        figure.savefig(temporary, format=path.suffix[1:].lower())


def _draw_photo(
    axes: Axes, image: Image.Image, summary: Summary, width: float, height: float
) -> None:
    image.thumbnail((2000, 2000))
    axes.imshow(image, extent=(0, width, height, 0))
    axes.set_axis_off()
    axes.apply_aspect()
    taken: list[Bbox] = []
    for i, (name, (x1, y1, x2, y2)) in enumerate(zip(summary.names, summary.boxes, strict=True)):
        outline = [withStroke(linewidth=3.6, foreground="black", alpha=0.35)]
        box = Rectangle((x1, y1), x2 - x1, y2 - y1, fill=False, color=_colour(i), linewidth=2.2)
        box.set(path_effects=outline, clip_on=False)
        axes.add_artist(box)
        plate = {"boxstyle": "square,pad=0.2", "color": _colour(i)}
        tag = axes.text(0, 0, _wrap(name), bbox=plate, **_style(11, weight="bold"))
        taken.append(_place_tag(axes, tag, axes.transData.transform([(x1, y2), (x2, y1)]), taken))


def _place_tag(axes: Axes, tag: Text, corners: Array, taken: list[Bbox]) -> Bbox:
    """Put a box's name at the first of its corners where it covers no other name."""
    (left, bottom), (right, top) = corners
    size = _size(tag) * DPI + 0.4 * float(tag.get_fontsize()) * DPI / 72
    places = [
        Bbox.from_bounds(*np.clip((x, y), axes.bbox.min, axes.bbox.max - size), *size)
        for y in (top, top - size[1], bottom - size[1], bottom)
        for x in (left, right - size[0])
    ]
    best = min(places, key=lambda place: place.count_overlaps(taken))
    tag.set_position(tuple(axes.transData.inverted().transform(best.min + size / 2)))
    return best


def _draw_nodes(axes: Axes, summary: Summary, photo_size: Array, canvas: Array) -> None:
    axes.set(xlim=(0, canvas[0]), ylim=(canvas[1], 0))
    axes.set_axis_off()
    if not summary.names:
        axes.text(canvas[0] / 2, canvas[1] / 2, "no objects found", **_style(13, style="italic"))
        return
    predicates: dict[tuple[int, int], list[str]] = {}  # all of a pair's share one arrow
    for t in summary.triplets:
        predicates.setdefault((t.subject, t.object), []).append(t.predicate)
    words = {ends: "\n".join(map(_wrap, dict.fromkeys(all_))) for ends, all_ in predicates.items()}
    pill = {"boxstyle": "round,pad=0.45,rounding_size=0.7", "edgecolor": "none"}
    nodes = [
        axes.text(
            0,
            0,
            _wrap(name) + (f"\n↻ {words.pop((i, i))}" if (i, i) in words else ""),
            bbox=pill | {"facecolor": _colour(i)},
            **_style(13, weight="bold"),
        )
        for i, name in enumerate(summary.names)
    ]
    plate = {"boxstyle": "round,pad=0.15", "color": "white"}
    labels = {
        ends: axes.text(0, 0, text, bbox=plate, **_style(12, style="italic"))
        for ends, text in words.items()
    }
    room: dict[tuple[int, int], Array] = {}  # opposite arrows lie side by side, as one edge
    for (a, b), label in labels.items():
        edge = (b, a) if (b, a) in room else (a, b)
        room[edge] = room.get(edge, 0) + _size(label)
    node_sizes = np.array([_size(node) for node in nodes]) + 0.2
    centres = layout(
        np.array(summary.boxes).reshape(-1, 2, 2).mean(1) / photo_size,
        node_sizes,
        np.array(list(room), dtype=int).reshape(-1, 2),
        np.array(list(room.values())).reshape(-1, 2),
        canvas,
    )
    places = np.array([*centres, *(centres[list(edge)].mean(0) for edge in room)])
    sizes = np.array([*node_sizes, *room.values()])
    zoom = min(MAX_ZOOM, *canvas / (2 * abs(places - canvas / 2) + sizes).max(0))
    centres, node_sizes = canvas / 2 + zoom * (centres - canvas / 2), zoom * node_sizes
    for text in [*nodes, *labels.values()]:
        text.set_fontsize(zoom * float(text.get_fontsize()))
    for node, centre in zip(nodes, centres, strict=True):
        node.set_position(tuple(centre))
    for (a, b), label in labels.items():
        both = _size(label) + _size(labels[b, a]) + 0.2 if (b, a) in labels else np.zeros(2)
        label.set_position(_draw_arrow(axes, centres[[a, b]], node_sizes[[a, b]], both, zoom))


def _draw_arrow(
    axes: Axes, ends: Array, sizes: Array, both_labels: Array, zoom: float
) -> tuple[float, float]:
    """Join two nodes, bowing far enough to clear an opposite arrow; return the label's place."""
    normal = (ends[1] - ends[0])[::-1] * (1, -1)
    middle = ends.mean(0) + normal * (both_labels / 4 / (abs(normal) + 1e-9)).min()
    inside = (sizes / 2 / (abs(middle - ends) + 1e-9)).min(-1, keepdims=True).clip(max=1)
    start, end = ends + inside * (middle - ends)
    control = 2 * middle - (start + end) / 2 if both_labels.any() else (start + end) / 2
    curve = Curve([start, control, end], [Curve.MOVETO, Curve.CURVE3, Curve.CURVE3])
    arrow = FancyArrowPatch(path=curve, arrowstyle="-|>", mutation_scale=16 * zoom)
    arrow.set(color="#5b6270", linewidth=1.4 * zoom)
    axes.add_artist(arrow)
    return middle[0], middle[1]


def _colour(number: int) -> str:
    return COLOURS[number % len(COLOURS)]


def _style(size: int, **more: str) -> dict[str, Any]:
    return {"fontsize": size, "color": INK, "ha": "center", "va": "center", **more}


def _wrap(name: str) -> str:
    return textwrap.fill(name, 18, max_lines=3, placeholder="…")


def _size(text: Text) -> Array:
    return np.array(text.get_window_extent().size) / DPI
