"""What the picture looks like, measured on what Matplotlib renders."""

import itertools
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.patches import FancyArrowPatch, PathPatch, Rectangle
from matplotlib.transforms import Bbox

from relgraph import draw_graph
from relgraph.drawing import layout
from relgraph.graph import EDGE
from relgraph.io.graph_records import graph_from_dict


def scene(boxes, relations=(), size=(640, 480)):
    return graph_from_dict(
        {
            "image_id": "scene",
            "width": size[0],
            "height": size[1],
            "boxes": [
                {"label": label, "score": 1, "xyxy": list(xyxy), "attributes": words}
                for label, xyxy, *words in boxes
            ],
            "relations": [
                {"subject": a, "predicate": predicate, "object": b, "score": score}
                for a, predicate, b, score in relations
            ],
        }
    )


def rider(*words, scores=(0.9, 0.25), name="man"):
    boxes = [
        (name, (200, 50, 330, 300), *words),
        ("horse", (150, 180, 500, 450)),
        ("hat", (245, 50, 285, 75)),
    ]
    return scene(boxes, [(0, "riding", 1, scores[0]), (0, "wearing", 2, scores[1])])


def crowd(count, edges, size=(640, 480)):
    """Small boxes in a huddle, under two that cover the photo."""
    rng = np.random.default_rng(count)
    corners = rng.uniform(0.3, 0.6, (count, 2)) * size
    small = np.hstack([corners, corners + rng.uniform(0.02, 0.05, (count, 2)) * size]).tolist()
    boxes = [("thing", box, "red") for box in small] + [("sky", (0, 0, *size))] * 2
    pairs = rng.permutation(list(itertools.permutations(range(count), 2)))[:edges].tolist()
    return scene(boxes, [(a, "in front of", b, rng.uniform()) for a, b in pairs], size)


def rendered(figure):
    FigureCanvasAgg(figure).draw()
    return figure


def plates(axes):
    return [t.get_bbox_patch().get_window_extent() for t in axes.texts if t.get_bbox_patch()]


def overlap(a, b):
    shared = Bbox.intersection(a, b)
    return shared is not None and min(shared.size) > 0.1


def any_overlap(extents):
    return any(overlap(a, b) for a, b in itertools.combinations(extents, 2))


def inside(inner, outer):
    return all(outer.padded(0.5).contains(*corner) for corner in inner.corners())


def texts(axes):
    return {text.get_text(): text for text in axes.texts}


def drawn(axes, kind):
    """The patches of one kind, without the translucent halos."""
    return [p for p in axes.patches if type(p) is kind and p.get_edgecolor()[3] == 1]


def svg_texts(path):
    return [element.text for element in ElementTree.parse(path).iter()]


def test_attributes_are_a_smaller_line_inside_the_node():
    photo, graph = rendered(draw_graph(rider("tall", "smiling"))).axes
    name, note = texts(graph)["man"], texts(graph)["tall, smiling"]
    assert inside(note.get_window_extent(), name.get_bbox_patch().get_window_extent())
    assert note.get_window_extent().y1 <= name.get_window_extent().y0
    assert note.get_fontsize() < name.get_fontsize()
    assert set(texts(photo)) == {"man", "horse", "hat"}


def test_many_long_attributes_are_cut_and_counted():
    graph = draw_graph(rider("x" * 300, "light blue", *(f"colour{n}" for n in range(6)))).axes[1]
    assert f"{'x' * 17}…,\nlight blue +6" in texts(graph)


def test_a_stronger_edge_is_wider_and_darker_and_scores_are_written():
    graph = draw_graph(rider()).axes[1]
    strong, weak = drawn(graph, FancyArrowPatch)
    assert strong.get_linewidth() > 1.5 * weak.get_linewidth()
    assert sum(strong.get_edgecolor()) < sum(weak.get_edgecolor())
    for predicate, score in (("riding", "0.90"), ("wearing", "0.25")):
        assert texts(graph)[score].get_position()[0] == texts(graph)[predicate].get_position()[0]


def test_annotations_have_no_numbers():
    graph = draw_graph(rider(scores=(1, 1))).axes[1]
    assert set(texts(graph)) == {"man", "horse", "hat", "riding", "wearing"}


def test_a_stated_relation_is_drawn_as_certain_whatever_its_score():
    graph = rider()
    graph[EDGE].stated = graph[EDGE].score < 0.5
    shown = draw_graph(graph, top=None).axes[1]
    assert set(texts(shown)) == {"man", "horse", "hat", "riding", "0.90", "wearing"}
    wearing, riding = (arrow.get_linewidth() for arrow in shown.patches)  # the surest first
    assert wearing > riding


def test_min_score_leaves_out_weak_relations():
    graph = draw_graph(rider(), min_score=0.5).axes[1]
    assert set(texts(graph)) == {"man", "horse", "hat", "riding", "0.90"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("count", "edges", "size"), [(18, 8, (640, 480)), (6, 24, (300, 640)), (10, 0, (2000, 200))]
)
def test_nothing_covers_a_label_or_a_small_box(count, edges, size):
    figure = rendered(draw_graph(crowd(count, edges, size), top=None))
    photo, graph = figure.axes
    tags = plates(photo)
    assert not any_overlap(tags + plates(graph))
    assert all(inside(plate, axes.bbox) for axes in figure.axes for plate in plates(axes))

    boxes = [box.get_window_extent() for box in drawn(photo, Rectangle)]
    small = sorted(boxes, key=lambda box: box.width)[:count]
    assert not any(overlap(tag, box) for tag in tags for box in small)

    leaders = [line.get_window_extent().padded(1) for line in drawn(photo, PathPatch)]
    for tag, box in zip(tags, boxes, strict=True):
        joined = any(line.overlaps(tag) and line.overlaps(box) for line in leaders)
        assert joined or tag.padded(1).overlaps(box)


def test_a_tag_with_room_sits_on_its_box():
    photo = rendered(draw_graph(scene([("dog", (200, 200, 400, 400))]))).axes[0]
    (tag,), (box,) = plates(photo), drawn(photo, Rectangle)
    assert tag.min == pytest.approx(box.get_window_extent().corners()[1], abs=1)
    assert not drawn(photo, PathPatch)


def test_overlaps_that_annealing_leaves_are_undone(monkeypatch):
    square = 0.2 * np.array([[0.0, 0], [0, 1], [1, 0], [1, 1]])
    monkeypatch.setattr(layout, "anneal", lambda *_: square)
    boxes = [(name, (0, 0, 99, 99)) for name in "abcd"]
    graph = scene(boxes, [(0, "in front of", 3, 0.5), (1, "looking at", 2, 0.5)])
    assert not any_overlap(plates(rendered(draw_graph(graph)).axes[1]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "dpi", "engine"), [((9, 3), 72, None), ((5, 4), 200, "constrained")]
)
def test_each_picture_of_a_panel_stays_in_its_subfigure(size, dpi, engine):
    figure = Figure(size, dpi, layout=engine)
    canvas, settings = figure.canvas, dict(matplotlib.rcParams.copy())
    parts = figure.subfigures(1, 2)
    for part in parts:
        assert draw_graph(rider("tall"), caption="a man rides " * 9, figure=part) is figure
    assert figure.canvas is canvas
    assert (tuple(figure.get_size_inches()), figure.dpi) == (size, dpi)
    assert dict(matplotlib.rcParams.copy()) == settings

    titles = [part.suptitle("a\ntitle") for part in parts] if engine else []
    rendered(figure)
    for part in parts:
        photo, graph = part.axes
        everything = [photo.bbox, *plates(graph)]
        assert all(inside(extent, part.bbox) for extent in everything)
        assert not any_overlap(everything + [title.get_window_extent() for title in titles])
        assert photo.bbox.width / photo.bbox.height == pytest.approx(640 / 480)
        assert Bbox.union(everything).width > 0.7 * part.bbox.width


def test_text_and_lines_scale_with_the_figure():
    figure = draw_graph(rider(), figure=Figure((8, 4)))

    def lengths():
        photo, graph = rendered(figure).axes
        lines = [patch.get_linewidth() for patch in (*photo.patches, *graph.patches)]
        return np.array(lines + [text.get_fontsize() for text in (*photo.texts, *graph.texts)])

    before = lengths()
    figure.set_size_inches(4, 2)
    assert lengths() == pytest.approx(before / 2)


def test_words_stay_text_when_the_caller_saves(tmp_path):
    name, word = r"$\oops$ <b>", "$x^2$ & co"
    figure = draw_graph(rider(word, name=name), figure=Figure())
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(tmp_path / "a.svg")
    assert {name, word} <= set(svg_texts(tmp_path / "a.svg"))


def test_a_path_saves_the_whole_figure(tmp_path):
    left, right = Figure().subfigures(1, 2)
    left.suptitle("the other side")
    draw_graph(rider(), path=tmp_path / "a.svg", figure=right)
    assert {"the other side", "riding"} <= set(svg_texts(tmp_path / "a.svg"))
