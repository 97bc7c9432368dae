"""Placing a graph's nodes, arrows and labels so that no text covers another.

Force-directed layouts treat nodes as points, and these are wide, as are the labels on their edges.
So we anneal a cost that sees the real rectangles.

All lengths are in inches, and y points down. Rectangles are ``x1, y1, x2, y2``.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]
Edges = NDArray[np.int_]

EDGE_LENGTH = 1.75
STEPS = 500
STEPS_PER_NODE = 40
CANDIDATES = 24
MAX_ZOOM = 1.3  # a small graph is enlarged to fill its canvas
MAX_STRETCH = 1.35  # and its arrows are lengthened
ROW_GAP = 0.14  # between nodes that have no arrows
SHELF = 0.35  # between those and the rest


class Layout(NamedTuple):
    """Where everything goes, measured from the top left corner of ``size``."""

    nodes: Array
    labels: Array
    arrows: Array
    """The start, control point and end of each one's curve, ``[e, 3, 2]``."""
    size: Array
    zoom: float
    """The factor for all sizes of text."""


def arrange(
    hints: Array,
    node_sizes: Array,
    edges: Edges,
    label_sizes: Array,
    canvas: Array,
    temperature: float = 1,
) -> Layout:
    """Fit nodes, arrows and labels into ``canvas``, with no text on other text.

    Nodes that have no edge stand in rows underneath the rest.

    Args:
        hints: Where each node lies in the photo, from 0 to 1. Nodes are drawn gently towards it.
        node_sizes: Widths and heights, ``[n, 2]``.
        edges: Pairs of nodes, ``[e, 2]``.
        label_sizes: Widths and heights of the edges' labels, ``[e, 2]``.
        canvas: The width and height of the area.
        temperature: Under 1, annealing is shorter and stays nearer to the hints, as suits a layout
            that has only to be mended.
    """
    linked, ends = np.unique(edges, return_inverse=True)
    alone = np.setdiff1d(np.arange(len(hints)), linked)
    network = _Network(node_sizes[linked], ends.reshape(-1, 2), label_sizes)
    shelf = SHELF if len(alone) and len(linked) else 0

    centres, extent = np.empty((0, 2)), np.zeros(2)
    if len(linked):
        below = shelf + _rows(node_sizes[alone], canvas[0])[1][1]
        room = canvas - (0, min(below, canvas[1] / 2))
        centres = network.untangle(hints[linked], room, temperature)
        extent = network.route(centres)[0].size

    widest = max(extent[0], node_sizes[:, 0].max())
    square = math.sqrt((node_sizes[alone] + ROW_GAP).prod(-1).sum())
    zoom = min(MAX_ZOOM, canvas[0] / widest)
    while True:
        rows, block = _rows(node_sizes[alone], min(canvas[0] / zoom, widest + 1.3 * square))
        room = canvas / zoom - (0, shelf + block[1])
        if extent[1] <= room[1]:
            break
        zoom *= 0.98

    layout = Layout(centres, np.empty((0, 2)), np.empty((0, 3, 2)), extent, 1)
    if len(linked):
        stretch = (1 + (room - extent) / (np.ptp(centres, axis=0) + 1e-9)).clip(1, MAX_STRETCH)
        for tried in (stretch, 1):
            layout, clear = network.route(centres * tried)
            if clear and (layout.size <= room + 1e-6).all():
                break
    size = np.array([max(layout.size[0], block[0]), layout.size[1] + shelf + block[1]])
    shift = np.array([(size[0] - layout.size[0]) / 2, 0])
    nodes = np.empty_like(node_sizes)
    nodes[linked], nodes[alone] = layout.nodes + shift, rows + np.array([size[0] / 2, size[1]])
    labels, arrows = layout.labels + shift, layout.arrows + shift
    return Layout(zoom * nodes, zoom * labels, zoom * arrows, zoom * size, zoom)


def retrace(
    centres: Array, node_sizes: Array, edges: Edges, label_sizes: Array, canvas: Array
) -> Layout:
    """Keep the nodes at ``centres``, scaled alike. The other arguments are :func:`arrange`'s."""
    network = _Network(node_sizes, edges, label_sizes)
    layout = network.route(network.spread(centres))[0]
    zoom = min(MAX_ZOOM, *canvas / layout.size)
    nodes, labels, arrows, size, _ = layout
    return Layout(zoom * nodes, zoom * labels, zoom * arrows, zoom * size, zoom)


def shared_area(a: Array, b: Array) -> Array:
    """Return the area that each rectangle of ``a`` shares with each of ``b``."""
    width = np.minimum(a[:, None, 2], b[:, 2]) - np.maximum(a[:, None, 0], b[:, 0])
    height = np.minimum(a[:, None, 3], b[:, 3]) - np.maximum(a[:, None, 1], b[:, 1])
    return width.clip(min=0) * height.clip(min=0)


def _rectangles(centres: Array, sizes: Array | float) -> Array:
    return np.hstack([centres - sizes / 2, centres + sizes / 2])


def _rows(sizes: Array, width: float) -> tuple[Array, Array]:
    """Set nodes in centred rows; return their centres, from the bottom middle, and the extent."""
    spaced = sizes + ROW_GAP
    rows: list[list[int]] = []
    even = spaced[:, 0].sum() / max(1, math.ceil(spaced[:, 0].sum() / (width + ROW_GAP)))
    for node in range(len(sizes)):
        used = spaced[rows[-1], 0].sum() if rows else math.inf
        if used >= even or used + sizes[node, 0] > width:
            rows.append([])
        rows[-1].append(node)
    centres, extent = np.empty_like(sizes), np.zeros(2)
    for row in reversed(rows):
        widths, height = spaced[row, 0], spaced[row, 1].max()
        centres[row, 0] = widths.cumsum() - widths / 2 - widths.sum() / 2
        centres[row, 1] = -extent[1] - (height - ROW_GAP) / 2
        extent = np.array([max(extent[0], widths.sum()), extent[1] + height])
    return centres, (extent - ROW_GAP).clip(min=0)


class _Network:
    """The nodes that have edges, and those edges with their labels."""

    def __init__(self, sizes: Array, edges: Edges, label_sizes: Array) -> None:
        self.sizes, self.edges, self.label_sizes = sizes, edges, label_sizes
        opposite = (edges[:, None] == edges[:, ::-1]).all(-1)
        self.bows = opposite.any(1)[:, None] * (label_sizes + opposite @ label_sizes + 0.2) / 4
        """How far each label must move, in x or in y, to clear that of an opposite edge."""

    def untangle(self, hints: Array, room: Array, temperature: float) -> Array:
        """Anneal the nodes' centres, and spread them."""
        single = ~self.bows.any(1) | np.less(*self.edges.T)  # opposite edges count as one
        spans = (self.label_sizes + 2 * self.bows)[single]
        needed = 1.3 * (np.vstack([self.sizes, spans]) + 0.3).prod(-1).sum()
        room = np.maximum(room * max(1, math.sqrt(needed / room.prod())), 2 * self.sizes.max(0))
        return self.spread(anneal(hints, self.sizes, self.edges[single], spans, room, temperature))

    def spread(self, centres: Array) -> Array:
        """Move the nodes apart until every label has a free place."""
        for _ in range(60):
            if self.route(centres)[1]:
                break
            centres = 1.08 * centres
        return centres

    def route(self, centres: Array) -> tuple[Layout, bool]:
        """Draw the arrows and slide each label along its arrow; say whether all text is clear."""
        sizes, label_sizes = self.sizes, self.label_sizes
        start, end = centres[self.edges.T]
        normal = (end - start)[:, ::-1] * (1, -1)
        bulge = normal * (self.bows / (abs(normal) + 1e-9)).min(-1, keepdims=True)
        curves = np.stack([start, (start + end) / 2 + 2 * bulge, end], axis=1)

        steps = np.linspace(0, 1, 201)[None]
        points, ends = _blossom(curves, steps, steps), self.edges.T[..., None]
        leaves, arrives = (abs(points - centres[ends]) < sizes[ends] / 2 + 0.03).all(-1).mean(-1)
        cuts = np.column_stack([leaves, 1 - arrives])  # an arrow is the part outside its two nodes
        arrows = _blossom(curves, cuts[:, [0, 0, 1]], cuts[:, [0, 1, 1]])

        shares = 0.48 + 0.04 * np.array([[0, *(n * way for n in range(1, 10) for way in (-1, 1))]])
        tries = _blossom(arrows, shares, shares)
        dots = _blossom(arrows, steps[:, ::8], steps[:, ::8])
        nodes = _rectangles(centres, sizes + 0.06)
        clear = np.count_nonzero(shared_area(nodes, nodes)) == len(nodes)
        heads = _rectangles(arrows[:, 2], 0.3)
        labels = np.empty_like(label_sizes)
        for i, size in enumerate(label_sizes):
            places = _rectangles(tries[i], size + 0.04)
            taken = np.vstack([nodes, heads[i], _rectangles(labels[:i], label_sizes[:i])])
            covers = np.count_nonzero(shared_area(places, taken), axis=1) > 0
            others = np.delete(dots, i, axis=0).reshape(-1, 2)
            struck = shared_area(places, _rectangles(others, 0.05)).any(1)
            best = np.argmin(2 * covers + struck)
            labels[i], clear = tries[i, best], clear and not covers[best]

        corners = np.vstack([_rectangles(centres, sizes), _rectangles(labels, label_sizes)])
        everything = np.vstack([corners.reshape(-1, 2), dots.reshape(-1, 2)])
        low = everything.min(0)
        return Layout(centres - low, labels - low, arrows - low, everything.max(0) - low, 1), clear


def _blossom(curves: Array, u: Array, v: Array) -> Array:
    """Return the curves' points where ``u == v``; else the control point of the part between."""
    weights = np.stack([(1 - u) * (1 - v), u + v - 2 * u * v, u * v], axis=-1)
    return weights @ curves


def anneal(
    hints: Array, node_sizes: Array, edges: Edges, label_sizes: Array, canvas: Array, start: float
) -> Array:
    """Return each node's centre, ``[n, 2]``, by cooling from the temperature ``start``.

    The other arguments are those of :func:`arrange`. An edge's label sits halfway along it.
    """
    cost = _Cost(hints * canvas, node_sizes, edges, label_sizes)
    rng = np.random.default_rng(0)
    low, high = node_sizes / 2, canvas - node_sizes / 2
    centres = np.clip(hints * canvas, low, high)
    steps = int(start * min(max(STEPS, STEPS_PER_NODE * len(hints)), 3 * STEPS))
    for step in range(steps if len(hints) > 1 else 0):
        heat = start * (1 - step / steps) ** 2
        node = step % len(centres)
        tries = np.repeat(centres[None], CANDIDATES, axis=0)  # the first stays as it is
        tries[1:, node] += rng.normal(size=(CANDIDATES - 1, 2)) * canvas * (0.02 + 0.4 * heat)
        other = int(rng.integers(len(centres)))
        tries[1, [node, other]] = centres[[other, node]]
        tries = np.minimum(np.maximum(tries, low), high)
        centres = tries[(cost(tries.T.copy()) - 0.5 * heat * rng.gumbel(size=CANDIDATES)).argmin()]
    middle = ((centres - node_sizes / 2).min(0) + (centres + node_sizes / 2).max(0)) / 2
    return centres + canvas / 2 - middle


class _Cost:
    """What annealing minimises. Candidates are the last axis: NumPy is slow along short ones."""

    def __init__(self, hints: Array, node_sizes: Array, edges: Edges, label_sizes: Array) -> None:
        self.hints, self.ends = hints.T[..., None], edges.T.copy()
        half = np.concatenate([node_sizes, label_sizes]).T[..., None] / 2  # nodes, then labels
        a, b = self.text_pairs = np.triu_indices(half.shape[1], 1)
        self.spacing = half[:, a] + half[:, b] + np.reshape([0.32, 0.3], (2, 1, 1))
        # An arrow may touch its two ends and its own label, and must keep clear of all other text.
        self.clearance = np.tile(half[:, None] + 0.15, (1, len(edges), 1, CANDIDATES))
        for i, (subject, obj) in enumerate(edges):
            self.clearance[:, i, [subject, obj, len(hints) + i]] = 0

    def __call__(self, centres: Array) -> Array:
        """Return the cost of each of several layouts, ``[2, n, CANDIDATES]``."""
        (subjects, objects), (a, b) = self.ends, self.text_pairs
        start, end = centres.take(subjects, 1), centres.take(objects, 1)
        texts = np.concatenate([centres, (start + end) / 2], axis=1)
        over = self.spacing - abs(texts.take(a, 1) - texts.take(b, 1))
        crowding = np.maximum(np.minimum(over[0], over[1]), 0).sum(0)

        step = (end - start)[:, :, None]  # [2, e, 1, tries]
        offset = texts[:, None] - start[:, :, None]  # [2, e, texts, tries]
        (dx, dy), (x, y) = step, offset
        square = dx**2 + dy**2
        share = np.minimum(np.maximum((x * dx + y * dy) / (square + 1e-9), 0), 1)
        depth = self.clearance - abs(offset - share * step)
        struck = np.maximum(np.minimum(depth[0], depth[1]), 0).sum((0, 1))

        side = dx * y - dy * x
        straddles = side.take(subjects, 1) * side.take(objects, 1) < -1e-9
        crossings = (straddles & straddles.swapaxes(0, 1)).sum((0, 1)) / 2

        stretch = ((np.sqrt(square) - EDGE_LENGTH) ** 2).sum((0, 1))
        drift = ((centres - self.hints) ** 2).sum((0, 1)) / math.sqrt(centres.shape[1])
        return 40 * crowding + 30 * struck + 3 * crossings + 0.6 * stretch + 0.25 * drift
