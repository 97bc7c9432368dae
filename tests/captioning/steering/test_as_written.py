"""A user's names, attributes, predicates and required words are said as they were written."""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from captioning import Captioner
from captioning.data.tokenizer import caption_words, tokenize, words_of
from captioning.data.vocabulary import Vocabulary
from captioning.steering.mentions import find_mentions
from captioning.steering.planning import Request
from captioning.steering.spelling import as_written, spellings
from relgraph import load_graph
from relgraph.language.names import ATTRIBUTES, default_names

COMMON = Vocabulary(["a", "red", "gate", "holding"])


def said(text):
    return as_written(words_of(text), spellings([text], COMMON))


@pytest.fixture(scope="module")
def starter():
    return Captioner.load()


@pytest.fixture
def graph(tmp_path):
    def make(*names, predicate="on", attributes=()):
        boxes = [{"label": name, "xyxy": [n, n, 50 + n, 50]} for n, name in enumerate(names)]
        boxes[0]["attributes"] = list(attributes)
        relations = [
            {"subject": 0, "predicate": predicate, "object": n} for n in range(1, len(names))
        ]
        content = {"image_id": "a", "width": 99, "height": 99, "boxes": boxes}
        (file := tmp_path / "a.json").write_text(json.dumps(content | {"relations": relations}))
        return load_graph(file)

    return make


@given(st.lists(st.text("aé5-+#'\"()/.,&%£狗", min_size=1, max_size=5), max_size=3))
def test_any_phrase_comes_back_as_it_was_written(parts):
    text = " ".join(["xY", *parts])
    assert said(text) == text


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("Traffic Light", "traffic light"),
        (" RED", "red"),
        ("Holding", "holding"),
        ("Okapi", "okapi"),
        ("iPhone", "iPhone"),
        ("Gate A", "Gate A"),
        ("USB", "USB"),
        ("cafe\u0301\u200e", "café"),
        ("x\x1b[2J", "x?[2J"),
    ],
)
def test_only_a_headings_capitals_and_invisible_marks_are_dropped(text, wanted):
    assert said(text) == wanted


def test_ordinary_phrases_have_the_words_of_a_caption():
    for text in (*default_names().numbers, *ATTRIBUTES, "dog's toy", "T-shirt", "红苹果"):
        assert list(words_of(text)) == tokenize(text)
    assert words_of("...") == words_of(" ") == ()
    assert tokenize("size -5 C++") == ["size", "5", "c", "+", "+"]  # as the metrics need


def test_a_captions_words_keep_those_of_names_whole():
    assert caption_words("a C++, and -5 C.", ["c++"]) == ["a", "c++", ",", "and", "5", "c."]


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["size -5 valve", "size 5 valve", "C++", "white blood cell", '1/2" pipe (copper)']
)
def test_the_starter_says_a_name_whole_and_finds_its_box(starter, graph, name):
    for scene in (graph(name), graph(name, "table")):
        caption = starter.caption(scene, follow=True)
        assert caption.count(name) == 1, caption
        assert not {*tokenize(caption.replace(name, ""))} & {*tokenize(name)}, caption
        assert next(m["box"] for m in starter.mentions(scene, caption) if name in m["words"]) == 0


@pytest.mark.slow
def test_attributes_predicates_plurals_and_required_words(starter, graph):
    scene = graph("Man", "iPhone", "iPhone", predicate="w/", attributes=["C#"])
    caption = starter.caption(scene, follow=True, require="+5 V")
    assert all(words in caption for words in ("man", "two iPhones", "w/", "C#", "+5 V")), caption
    caption = starter.caption(graph("size 5 valve", "table"), follow=True, require="valve")
    assert "size 5 valve" in caption and caption.count("valve") == caption.count("5") == 1


@pytest.mark.parametrize(
    "name",
    ["St. Bernard", "Yahoo! mug", "salt and pepper shaker", "O'Brien's hat", "bag of red nails"],
)
def test_a_name_is_one_mention_whatever_it_holds(graph, name):
    caption = f"a red {name} on a table. two {name.removesuffix('s')}s"
    mentions = find_mentions(graph(name, "table", name), caption)
    assert [m["words"] for m in mentions] == re.split(r" on |(?<=table)\. ", caption)
    assert [m["box"] for m in mentions] == [0, 1, 0] and mentions[2]["others"] == [2]


@pytest.mark.slow
def test_a_required_predicate_is_said_once_and_a_required_phrase_stays_whole(starter, graph):
    scene = graph("man", "horse", predicate="riding")
    assert starter.caption(scene, follow=True, require="riding").count("riding") == 1
    assert "man riding" in starter.caption(scene, follow=True, sentences=2, require="man riding")


@pytest.mark.slow
def test_a_chosen_box_without_a_name_is_passed_over(starter, graph):
    scene = graph("unknown", "gizmo", attributes=["red"])
    [caption] = starter.stream([scene], Request(about=[0, 1]))
    assert "gizmo" in caption.caption and "red" not in caption.caption
    assert next(starter.stream([scene], Request(about=0))).caption
