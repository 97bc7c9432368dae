"""Placing labelled nodes so that no text covers other text or an arrow.

Force-directed layouts treat nodes as points, and these are wide, as are the labels on their edges.
So we anneal a cost that sees the real rectangles. All lengths are in inches.
"""

import math

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]

EDGE_LENGTH = 1.75
STEPS = 500
STEPS_PER_NODE = 40
CANDIDATES = 24


def layout(
    hints: Array, node_sizes: Array, edges: NDArray[np.int_], label_sizes: Array, canvas: Array
) -> Array:
    """Return each node's centre, ``[n, 2]``; an edge's label sits halfway along it.

    Args:
        hints: Where each node lies in the photo, from 0 to 1. Nodes are drawn gently towards it.
        node_sizes: Widths and heights, ``[n, 2]``.
        edges: Pairs of nodes, ``[e, 2]``.
        label_sizes: Widths and heights of the edges' labels, ``[e, 2]``.
        canvas: The width and height of the area.
    """
    cost = _Cost(hints * canvas, node_sizes, edges, label_sizes)
    rng = np.random.default_rng(0)
    low, high = node_sizes / 2, canvas - node_sizes / 2
    centres = np.clip(cost.hints, low, high)
    steps = min(max(STEPS, STEPS_PER_NODE * len(hints)), 3 * STEPS)
    for step in range(steps if len(hints) > 1 else 0):
        heat = (1 - step / steps) ** 2
        node = step % len(centres)
        tries = np.repeat(centres[None], CANDIDATES, axis=0)  # the first stays as it is
        tries[1:, node] += rng.normal(size=(CANDIDATES - 1, 2)) * canvas * (0.02 + 0.4 * heat)
        other = int(rng.integers(len(centres)))
        tries[1, [node, other]] = centres[[other, node]]
        tries = np.clip(tries, low, high)
        centres = tries[np.argmin(cost(tries) - 0.5 * heat * rng.gumbel(size=CANDIDATES))]
    middle = ((centres - node_sizes / 2).min(0) + (centres + node_sizes / 2).max(0)) / 2
    return centres + canvas / 2 - middle


class _Cost:
    def __init__(
        self, hints: Array, node_sizes: Array, edges: NDArray[np.int_], label_sizes: Array
    ) -> None:
        self.hints, self.edges = hints, edges
        self.half = np.concatenate([node_sizes, label_sizes]) / 2  # nodes, then labels
        nodes = len(hints)
        self.text_pairs = np.triu_indices(len(self.half), 1)
        # An arrow may touch its two ends and its own label, and must keep clear of all other text.
        self.foreign = np.ones((len(edges), len(self.half)), dtype=bool)
        for i, (subject, obj) in enumerate(edges):
            self.foreign[i, [subject, obj, nodes + i]] = False

    def __call__(self, centres: Array) -> Array:
        """The cost of each of several layouts, ``[tries, n, 2]``."""
        start, end = centres[:, self.edges[:, 0]], centres[:, self.edges[:, 1]]
        texts = np.concatenate([centres, (start + end) / 2], axis=1)
        a, b = self.text_pairs
        room = self.half[a] + self.half[b] + (0.32, 0.3)
        crowding = (room - abs(texts[:, a] - texts[:, b])).min(-1).clip(min=0).sum(-1)

        along = (end - start)[:, :, None]  # [tries, e, 1, 2]
        offset = texts[:, None] - start[:, :, None]  # [tries, e, texts, 2]
        share = ((offset * along).sum(-1) / ((along**2).sum(-1) + 1e-9)).clip(0, 1)
        gap = abs(offset - share[..., None] * along)
        struck = ((self.half + 0.15 - gap).min(-1).clip(min=0) * self.foreign).sum((1, 2))

        side = along[..., 0] * offset[..., 1] - along[..., 1] * offset[..., 0]
        straddles = side[:, :, self.edges[:, 0]] * side[:, :, self.edges[:, 1]] < -1e-9
        crossings = (straddles & straddles.transpose(0, 2, 1)).sum((1, 2)) / 2

        stretch = ((np.linalg.norm(end - start, axis=-1) - EDGE_LENGTH) ** 2).sum(-1)
        drift = ((centres - self.hints) ** 2).sum((1, 2)) / math.sqrt(len(self.hints))
        return 40 * crowding + 30 * struck + 3 * crossings + 0.6 * stretch + 0.25 * drift
