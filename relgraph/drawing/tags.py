"""Placing the tags on a photo, so that they cover neither each other nor small boxes.

Lengths and rectangles are as in ``layout.py``.
"""

from typing import NamedTuple

import numpy as np

from relgraph.drawing.layout import Array, shared_area

TAG_GAP = 0.025  # between two tags
SMALL_BOX_AREA = 4  # in tags' areas; a smaller box must not be touched by a tag
LARGE_BOX_SHARE = 0.2  # of the photo; tags prefer to lie on boxes that are larger than this
COVERING_COST, HIDING_COST = 1e6, 1e3  # of covering a tag, and of hiding a small box
LEADER_LENGTHS = (0.16, 0.3, 0.5, 0.8)
SHRINK = 0.85
MIN_LEGIBLE_ZOOM = 0.7  # tags shrink below this only to stay off each other


class Tags(NamedTuple):
    places: Array
    leaders: Array
    """From each tag to its box, ``[n, 2, 2]``; of no length where they touch."""
    zoom: float


def place_tags(boxes: Array, sizes: Array, area: Array) -> Tags:
    """Find a place inside ``area`` for each box's tag, shrinking all tags if they are crowded."""
    room = area[2:] - area[:2]
    zoom = min(1, *room / sizes.max(0), np.sqrt(0.4 * room.prod() / sizes.prod(-1).sum()))
    while True:
        places, leaders, worst = _place(boxes, zoom * sizes, area, zoom * TAG_GAP)
        if worst < (HIDING_COST if zoom * SHRINK > MIN_LEGIBLE_ZOOM else COVERING_COST):
            return Tags(places, leaders, zoom)
        zoom *= SHRINK


def _place(boxes: Array, sizes: Array, area: Array, gap: float) -> tuple[Array, Array, float]:
    """Give each tag its cheapest place in turn, twice over; return the highest cost too."""
    options = [_options(i, boxes, size, area) for i, size in enumerate(sizes)]
    places, leaders = np.zeros((len(boxes), 4)), np.zeros((len(boxes), 2, 2))
    placed, costs = np.zeros(len(boxes), dtype=bool), np.zeros(len(boxes))
    for i in np.tile(np.argsort(_areas(boxes), kind="stable"), 2):
        placed[i] = False
        tries, lines, fixed_cost = options[i]
        others = _padded(places[placed], gap)
        cost = (
            fixed_cost
            + COVERING_COST * (shared_area(tries, others) > 0).sum(1)
            + 0.5 * (shared_area(tries, _padded(others, 0.06)) > 0).sum(1)
            + 12 * _crosses(lines, others).sum(1)
            + 12 * _crosses(leaders[placed], tries).sum(0)
        )
        best = cost.argmin()
        places[i], leaders[i], costs[i], placed[i] = tries[best], lines[best], cost[best], True
    return places, leaders, costs.max()


def _options(number: int, boxes: Array, size: Array, area: Array) -> tuple[Array, Array, Array]:
    """Return one tag's places, their leader lines, and their costs whatever other tags do."""
    box = boxes[number]
    corners, cost = _corners(box, size, area)
    corners = corners.clip(area[:2], area[2:] - size)
    tries = np.hstack([corners, corners + size])

    end = (corners + size / 2).clip(box[:2], box[2:])
    lines = np.stack([end.clip(tries[:, :2], tries[:, 2:]), end], axis=1)
    length = np.linalg.norm(lines[:, 0] - end, axis=-1)
    cost += (length > 1e-6) * (2.5 + 4 * length + 5 * (length < 0.1))

    covered, areas = shared_area(tries, _padded(boxes, -1e-6)), _areas(boxes)
    small = areas < SMALL_BOX_AREA * size.prod()
    cost += 1.5 * covered[:, areas < LARGE_BOX_SHARE * _areas(area[None])].sum(1) / size.prod()
    share = covered / areas.clip(min=1e-9)
    cost += 12 * share.sum(1) + (small * (covered > 0) * HIDING_COST * (1 + share)).sum(1)

    # A tag that lies on another box's outline could be taken for that box's.
    others = np.arange(len(boxes)) != number
    near = shared_area(_padded(tries, 0.05), boxes[others])
    cost += 1.5 * ((near > 0) & (near < 0.999 * (size + 0.1).prod())).sum(1)
    cost += 4 * _crosses(lines, boxes[others & small]).sum(1)
    return tries, lines, cost


def _corners(box: Array, size: Array, area: Array) -> tuple[Array, Array]:
    """Return top left corners along a box's sides, around it and all over the area, with costs."""
    first, last = box[:2], box[2:] - size
    before, after = box[:2] - size, box[2:]
    shares = np.linspace(0, 1, 9)
    xs, ys = (first + shares[:, None] * (last - first)).T
    along = 0.3 * shares + 0.4 * (shares % 1 > 0)
    rows = ((before[1], 0), (first[1], 0.3), (after[1], 0.7), (last[1], 0.9))
    columns = ((before[0], 1), (after[0], 1), (first[0], 1.4), (last[0], 1.4))
    sides = [(np.broadcast_arrays(xs, y), cost) for y, cost in rows]
    sides += [(np.broadcast_arrays(x, ys), cost) for x, cost in columns]

    angles = np.linspace(0, 2 * np.pi, 24, endpoint=False)
    ways = np.stack([np.cos(angles), np.sin(angles)], axis=-1)
    ring = (before + after) / 2 + (after - before) / 2 * ways / abs(ways).max(-1, keepdims=True)
    grid = np.meshgrid(*np.linspace(area[:2], area[2:] - size, 12).T)
    away = np.vstack([*(ring + n * ways for n in LEADER_LENGTHS), np.reshape(grid, (2, -1)).T])
    inside = shared_area(np.hstack([away, away + size]), box[None])[:, 0] > 0
    return (
        np.vstack([*(np.transpose(side) for side, _ in sides), away]),
        np.concatenate([*(cost + along for _, cost in sides), 0.5 + 20 * inside]),
    )


def _crosses(lines: Array, rectangles: Array) -> Array:
    """Whether each line passes through each rectangle, ``[lines, rectangles]``."""
    start, step = lines[:, None, 0], lines[:, None, 1] - lines[:, None, 0] + 1e-12
    a, b = (rectangles[:, :2] - start) / step, (rectangles[:, 2:] - start) / step
    enter, leave = np.minimum(a, b), np.maximum(a, b)
    enter, leave = np.maximum(*enter.T).clip(min=0), np.minimum(*leave.T).clip(max=1)
    return (enter < leave).T & (abs(step).sum(-1) > 1e-6)


def _padded(rectangles: Array, margin: float) -> Array:
    return rectangles + margin * np.array([-1, -1, 1, 1])


def _areas(rectangles: Array) -> Array:
    return (rectangles[:, 2:] - rectangles[:, :2]).prod(-1)
