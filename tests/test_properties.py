"""A valid input is read rightly, and a spoilt one gives a sound result or an InputError."""

import csv
import io
import json
import unicodedata
from contextlib import suppress

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from captioning.data.readers import read_captions
from relgraph import EDGE, InputError, load_graph, save_graph
from relgraph.graph import box_names
from relgraph.graph_rows import graph_to_dict
from relgraph.io.export import to_json
from relgraph.io.graph_records import graph_from_dict
from relgraph.io.ids import ANY_ID, ANY_STEM, SUFFIXES, ByImage, as_id, folded, typed_id
from relgraph.io.outputs import output_path
from relgraph.io.relations import read_relations

ANY_TEXT = st.text(st.characters(), max_size=8)  # with control codes and half characters
KEYS = "id image image_id file_name images annotations caption text data train split 7 a.jpg"
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | ANY_TEXT
VALUES = st.recursive(
    SCALARS | st.sampled_from([*KEYS.split(), 10**400, 1e39]),
    lambda inner: (
        st.lists(inner, max_size=4)
        | st.dictionaries(st.sampled_from(KEYS.split()), inner, max_size=4)
    ),
    max_leaves=12,
)
STEMS = st.text("abAB\u00e9\u00c9\u00df\u4e2d_-1", min_size=1, max_size=4)
NAMES = st.builds(
    "{}{}".format,
    st.lists(STEMS, min_size=1, max_size=3).map("/".join),
    st.sampled_from(sorted(SUFFIXES)),
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("properties")


@given(st.integers(0, 10**15))
def test_a_number_is_one_id_in_any_type(number):
    assert {as_id(value, strict=True) for value in (number, float(number), f" {number}")} == {
        str(number)
    }
    assert typed_id(f"{number}.0") == typed_id(as_id(number)) == number
    assert typed_id(f"0{number}") == f"0{number}"


@given(st.lists(ANY_TEXT | NAMES, min_size=2, max_size=2, unique=True))
def test_each_id_has_its_own_file_inside_the_folder(folder, ids):
    paths = {output_path(folder, image_id, "json").resolve() for image_id in ids}
    assert len(paths) == 2
    assert all(path.is_relative_to(folder) for path in paths)


@given(
    st.lists(NAMES, max_size=6, unique_by=lambda name: folded(name).rpartition(".")[0]), st.data()
)
def test_photos_are_found_in_any_spelling(names, data):
    spellings = [str, str.upper, lambda name: unicodedata.normalize("NFD", name)]
    spellings += [lambda name: name.rpartition(".")[0], lambda name: name.replace("/", "\\")]
    typed = [data.draw(st.sampled_from(spellings))(name) for name in names]
    found = ByImage(zip(typed, names, strict=True)).of_photos(dict.fromkeys(names), nested=True)
    assert found == {name: name for name in names}


@given(*[st.lists(ANY_TEXT | NAMES | STEMS, max_size=5, unique=True)] * 2, st.booleans())
def test_matching_is_one_to_one_in_any_order(names, photos, nested):
    index, backwards = (ByImage((name, name) for name in order) for order in (names, names[::-1]))
    found = index.of_photos(dict.fromkeys(photos), nested)
    assert len(set(found.values())) == len(found)
    assert all(found[name] == name for name in set(names) & set(photos))
    assert backwards.of_photos(dict.fromkeys(photos[::-1]), nested) == found
    for photo in photos:
        with suppress(InputError):
            assert {index.get(photo, ANY_ID), index.get(photo, ANY_STEM)} <= {None, *names}


WORDS = st.text(
    st.characters(exclude_categories=["C", "Z"]) | st.sampled_from("\"',;|#"),
    min_size=1,
    max_size=4,
)
CAPTIONS = st.lists(WORDS, max_size=3).map(lambda words: " ".join(["A", *words]))


@given(
    st.dictionaries(NAMES, st.lists(CAPTIONS, min_size=1, max_size=3), min_size=1, max_size=3),
    st.sampled_from([("image", "caption"), ("Img Name", "alt_text")]),
    st.sampled_from(",;|\t"),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from([1, -1]),
)
def test_a_table_reads_back(folder, captions, header, separator, end, order):
    rows = [header, *((name, text) for name, texts in captions.items() for text in texts)]
    writer = csv.writer(table := io.StringIO(), delimiter=separator, lineterminator=end)
    writer.writerows(row[::order] for row in rows)
    (folder / "a.csv").write_bytes(table.getvalue().encode("utf-8-sig"))
    assert captions_in(folder / "a.csv") == captions


def captions_in(path, skip=False, columns=None):
    return {image.file_name: image.captions for image in read_captions(path, skip, columns)}


def is_read_or_refused(path, skip, columns=None):
    with suppress(InputError):
        images = read_captions(path, skip, columns)
        assert len({image.image_id for image in images}) == len(images) > 0
        assert all(image.file_name and image.captions and all(image.captions) for image in images)


PIECES = st.sampled_from([*KEYS.split(), *',;|\t\n\n\n"#[] ', "#0", "A dog", "#N/A", "\ufeff"])
COLUMNS = st.sampled_from([None, None, "image=1,caption=2", "caption=text+id", "records=data"])


@given(
    CAPTIONS,
    st.integers(0, 2),
    st.lists(PIECES | ANY_TEXT),
    st.booleans(),
    COLUMNS,
)
def test_a_table_is_read_and_any_other_text_is_read_or_refused(
    folder, caption, kept, pieces, skip, columns
):
    """The other text follows none, one or both of the valid table's lines."""
    quoted = caption.replace('"', '""')
    lines, path = ["id,image,caption,split\n", f'7,a.jpg,"{quoted}",train\n'], folder / "a.csv"
    path.write_text("".join(lines), "utf-8")
    assert captions_in(path, skip) == {"a.jpg": [caption]}
    path.write_bytes("".join([*lines[:kept], *pieces]).encode(errors="surrogatepass"))
    is_read_or_refused(path, skip, columns)


def spoilt(content, data):
    """Put any value in any place of a file's content."""
    if not (content and isinstance(content, list | dict) and data.draw(st.integers(0, 5))):
        return data.draw(VALUES)
    key = data.draw(
        st.sampled_from(list(content) if type(content) is dict else range(len(content)))
    )
    content[key] = spoilt(content[key], data)
    return content


def write_json(path, content):
    path.write_text(json.dumps(content))
    return path


def case_with(cases, name, old, new):
    """The content of one of the sample files, with one of its texts replaced."""
    text = (cases / f"{name}.json").read_text()
    return json.loads(text.replace(json.dumps(old), json.dumps(new)))


KETTLE, STOVE = "A red kettle stands on the stove.", "A kettle on a gas stove."
BOATS, SAND = "Two boats lie on the shore.", "Small boats rest on the sand."
CAPTION_FILES = {
    "vizwiz-flags/val": {"1.jpg": [KETTLE], "2.jpg": [BOATS], "3.jpg": ["A key lies on a shelf."]},
    "r2gen-splits/annotation": {"p1/0.png": [KETTLE], "p2/0.png": [BOATS]},
    "id-to-captions-json/refs": {"a.jpg": [KETTLE, STOVE], "b.jpg": [BOATS, SAND]},
    "blip-karpathy-ids/test": {
        "val2014/COCO_val2014_000000000042.jpg": [KETTLE, STOVE],
        "val2014/COCO_val2014_000000000073.jpg": [BOATS, SAND],
    },
}


@given(st.sampled_from(list(CAPTION_FILES)), CAPTIONS, st.booleans(), COLUMNS, st.data())
def test_json_captions_are_read_and_spoilt_ones_read_or_refused(
    folder, cases, name, caption, skip, columns, data
):
    content, path = case_with(cases, name, KETTLE, caption), folder / "a.json"
    assert captions_in(write_json(path, content), skip) == {
        photo: [caption if text == KETTLE else text for text in texts]
        for photo, texts in CAPTION_FILES[name].items()
    }
    is_read_or_refused(write_json(path, spoilt(content, data)), skip, columns)


# Each file's first image: its boxes, its subject, its predicate and its object.
RELATION_FILES = {
    "hico-det/test": ([(9, 9, 60, 90), (39, 49, 150, 95)], "person", "sit on", "bench"),
    "small/rel_norm": (
        [(200.5, 60, 260.5, 112.5), (150, 105, 370, 240)],
        "valve",
        "mounted on",
        "water pump",
    ),
}


@given(
    st.sampled_from(list(RELATION_FILES)), st.text("abé狗", min_size=1), st.booleans(), st.data()
)
def test_relations_are_read_and_spoilt_ones_read_or_refused(folder, cases, name, label, skip, data):
    boxes, subject, predicate, replaced = RELATION_FILES[name]
    content, path = case_with(cases, name, replaced, label), folder / "a.json"
    first = read_relations(write_json(path, content), skip_corrupt=skip)[0]
    assert first.boxes == list(map(pytest.approx, boxes))
    assert (first.labels, first.triples) == ([subject, label], [(0, predicate, 1)])
    with suppress(InputError):
        for image in read_relations(write_json(path, spoilt(content, data)), skip_corrupt=skip):
            assert all(max(s, o) < len(image.boxes) for s, _, o in image.triples)


@st.composite
def records(draw):
    side, score = st.floats(0, 99, width=32), st.floats(0, 1, width=32)
    xyxy = st.lists(side, min_size=4, max_size=4).map(sorted)
    box = {
        "label": ANY_TEXT,
        "xyxy": xyxy,
        "score": score,
        "attributes": st.lists(WORDS, max_size=2),
    }
    boxes = draw(st.lists(st.fixed_dictionaries(box), max_size=3))
    end = st.integers(0, max(len(boxes) - 1, 0))
    relation = {"subject": end, "predicate": ANY_TEXT, "object": end, "score": score}
    relations = draw(st.lists(st.fixed_dictionaries(relation), max_size=len(boxes)))
    about = {"image_id": draw(ANY_TEXT | st.integers()), "width": 100, "height": 99.5}
    return about | {"boxes": boxes, "relations": relations}


@given(records(), st.integers(0, 2))
def test_a_graph_file_reads_back(folder, record, channels):
    graph, path = graph_from_dict(record), folder / "graph.json"
    for kind in ("image", "box", "cell"):
        graph[kind].x = torch.randn(len(graph[kind].x), channels)
    path.unlink(missing_ok=True)
    save_graph(graph, path)
    again = load_graph(path)
    assert (graph_to_dict(again), again.names) == (graph_to_dict(graph), graph.names)
    assert torch.equal(again["box"].x, graph["box"].x)


@given(records(), st.data())
def test_a_graph_file_is_read_and_a_spoilt_one_read_or_refused(folder, record, data):
    graph = load_graph(path := write_json(folder / "graph.json", record))
    assert box_names(graph) == [box["label"] for box in record["boxes"]]
    assert graph["box"].xyxy.tolist() == [box["xyxy"] for box in record["boxes"]]
    ends = [[relation["subject"], relation["object"]] for relation in record["relations"]]
    assert graph[EDGE].edge_index.t().tolist() == ends
    for kind in ("image", "box", "cell"):
        graph[kind].x = torch.ones(len(graph[kind].x), 2)
    write_json(path, spoilt(json.loads(to_json(graph)), data))
    with suppress(InputError):
        graph = load_graph(path)
        json.dumps(graph_to_dict(graph), allow_nan=False)
        save_graph(graph, path)
