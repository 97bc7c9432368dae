"""Captions and graphs as outlines, and the boxes that a caption's phrases mean."""

import random

import pytest

from captioning.steering.mentions import find_mentions
from captioning.steering.outline import Outline, ParsedCaption
from captioning.steering.plain import plain_sentence
from captioning.steering.planning import Request, chosen_boxes, closed_part, further, plan
from relgraph import AddDirections, InputError
from relgraph.io.graph_records import graph_from_dict
from relgraph.selection import summarise


def graph_of(boxes, relations=()):
    """A box is "attributes name", or that and a score. They stand side by side."""
    rows = []
    for number, box in enumerate(boxes):
        words, score = (box, 1) if isinstance(box, str) else box
        *attributes, name = (word.replace("_", " ") for word in words.split())
        xyxy = [10 * number, 0, 10 * number + 9, 50]
        rows.append({"label": name, "attributes": attributes, "score": score, "xyxy": xyxy})
    keys = ("subject", "predicate", "object", "score")
    links = [dict(zip(keys, relation, strict=False)) for relation in relations]
    size = {"width": 10 * len(boxes) + 1, "height": 50}
    return graph_from_dict({"image_id": "x", **size, "boxes": rows, "relations": links})


def triples(outline):
    names = [" ".join(obj.name) for obj in outline.objects]
    links = (r for r in outline.relations if r.wanted)
    return [(names[k.subject], " ".join(k.predicate), names[k.object]) for k in links]


def test_plain_and_marked_captions_give_one_outline():
    plain = ParsedCaption.of_text("A young man in a red shirt rides a dirt bike.")
    marked = ParsedCaption.of_text(
        "[/EN#7/people A young man] in [/EN#8/clothing a red shirt] rides "
        "[/EN#9/vehicles a dirt bike] ."
    )
    assert plain[:2] == marked[:2] and marked.chains == ("7", "8", "9")
    assert triples(plain.outline) == [("man", "in", "shirt"), ("man", "rides", "dirt bike")]
    assert [t.attributes for t in plain.outline.objects] == [(("young",),), (("red",),), ()]


def test_a_graphs_own_names_are_nouns():
    assert not ParsedCaption.of_text("rusty gizmos leak").outline.objects
    [thing] = ParsedCaption.of_text("rusty gizmos leak", {"gizmo"}).outline.objects
    assert thing[:2] == (("gizmos",), (("rusty",),))


def test_mentions_go_by_name_attribute_relation_and_number():
    boxes = ["black dog", "white dog", "bicycle", ("man", 0.6), ("man", 0.5), "tree", "tree"]
    graph = graph_of(boxes, [(4, "riding", 2, 0.8)])
    caption = "A white dog, a Man riding a bike and two trees under a zzz."
    found = find_mentions(graph, caption)
    assert [(m["words"], m["box"], m["others"]) for m in found] == [
        ("A white dog", 1, []),
        ("a Man", 4, []),
        ("a bike", 2, []),
        ("two trees", 5, [6]),
        ("a zzz", None, []),
    ]
    assert all(caption[slice(*m["span"])] == m["words"] for m in found)
    assert [m["xyxy"] for m in found[-2:]] == [[50, 0, 69, 50], None]
    assert [find_mentions(graph, "a man", chosen)[0]["box"] for chosen in ([], [4])] == [3, 4]


@pytest.mark.parametrize(("name", "said"), [("scissors", "scissors"), ("dog", "some animals")])
def test_a_plural_may_mean_several_boxes(name, said):
    [mention] = find_mentions(graph_of([name, "table", name]), said)
    assert (mention["box"], mention["others"]) == (0, [2])


def test_any_text_has_mentions_within_it():
    rng, graph = random.Random(0), graph_of(["dog", "ball"], [(0, "with", 1)])
    text = "a an the dog's İ dogs ( ) ball , . of group and red 犬 cannot [/EN#1/x ] U.S."
    words = text.split()
    for _ in range(300):
        caption = " ".join(rng.choices(words, k=rng.randrange(9)))
        spans = [m["span"] for m in find_mentions(graph, caption)]
        ends = [end for span in spans for end in span]
        assert ends == sorted(ends) and all(0 <= end <= len(caption) for end in ends)


def test_objects_are_chosen_by_name_or_number():
    graph = graph_of([("man", 0.5), ("man", 0.9), "bicycle", "tennis_ball"])
    for about, chosen in [
        ("MAN", {1: "man"}),
        ("man,man", {1: "man", 0: "man"}),
        ("man 1", {0: "man"}),
        (["bike", "ball"], {2: "bike", 3: "ball"}),
        ("person", {1: "person"}),
        ("balls", {3: "balls"}),
        (0, {0: "man"}),
        (["3"], {3: "tennis ball"}),
    ]:
        found = chosen_boxes(graph, Request(about=about).objects)
        assert {box: " ".join(name) for box, name in found.items()} == chosen
    for about in ("woman", "4", "-1", "soccer ball", "?"):
        with pytest.raises(InputError, match=r"has no object .* it has: 0 man, 1 man, 2 bicycle"):
            chosen_boxes(graph, [about])


def test_about_wants_the_chosen_boxes_and_their_best_relation():
    relations = [(0, "near", 1, 0.3), (0, "riding", 1, 0.7), (0, "in", 2, 0.9)]
    [outline] = plan(graph_of(["man", "horse", "field"], relations), Request(about=[0, 1]), 20)
    assert [obj.wanted for obj in outline.objects] == [True, True, False]
    assert triples(outline) == [("man", "riding", "horse")] and len(outline.relations) == 3


def test_a_caption_about_a_hat_wants_its_wearer():
    relations = [(0, "wearing", 2, 0.3), (1, "wearing", 2, 0.7), (3, "behind", 2, 0.9)]
    [outline] = plan(graph_of(["man", "girl", "hat", "tree"], relations), Request(about="hat"), 20)
    assert triples(outline) == [("girl", "wearing", "hat")]


def test_like_boxes_become_a_plural():
    graph = graph_of(["dog", "dog", "red ball"], [(0, "chasing", 2), (1, "chasing", 2)])
    [outline] = plan(graph, Request(follow=True), 20)
    assert triples(outline) == [("dogs", "chasing", "ball")]
    assert outline.objects[0].attributes == (("two",),)


def test_guesses_that_repeat_words_are_said_once():
    boxes = [(words, 0.8) for words in ("man", "hat", "man", "hat", "man", "red hat", "man")]
    graph = graph_of(boxes, [(n, "wearing", n + 1, 0.9 - n / 10) for n in (0, 2, 4)])
    outlines = plan(graph, Request(follow=True), 20)
    assert list(map(triples, outlines)) == [[("man", "wearing", "hat")]] * 2
    assert outlines[1].objects[-1].attributes == (("red",),)


def test_a_relation_and_its_reverse_get_a_sentence_each():
    graph = graph_of(["dog", "cat", "water", "water"], [(0, "chasing", 1), (1, "chasing", 0)])
    *linked, alone = plan(graph, Request(follow=True), 20)
    assert list(map(triples, linked)) == [[("dog", "chasing", "cat")], [("cat", "chasing", "dog")]]
    assert [obj[:2] for obj in alone.objects] == [(("water",), ())]


def test_a_numbered_name_means_the_box_that_any_picture_calls_so():
    graph = graph_of([("man", 0.01), ("man", 0.02), *[("man", 0.9)] * 4, "hot_dog"])
    for also in ([], [1], [0, 1]):
        shown = summarise(graph, 6, also=also)
        assert [[*chosen_boxes(graph, [name])] for name in shown.names] == [
            [n] for n in shown.numbers
        ]
    with pytest.raises(InputError, match="has no object 'dog'"):
        chosen_boxes(graph, ["dog"])


@pytest.mark.parametrize("seed", range(30))
def test_following_says_every_box_and_stated_relation_once(seed):
    rng = random.Random(seed)
    count = rng.randint(1, 14)
    boxes = [(f"colour{n} name{n}", rng.random()) for n in range(count)]
    pairs = {(rng.randrange(count), rng.randrange(count)) for _ in range(rng.randrange(25))}
    relations = [(a, "on", b, rng.choice([1, rng.random()])) for a, b in sorted(pairs)]
    outlines = plan(graph_of(boxes, relations), Request(follow=True), 20)
    said = [triple for outline in outlines for triple in triples(outline)]
    assert len(set(said)) == len(said)
    assert {(f"name{a}", p, f"name{b}") for a, p, b, score in relations if score == 1} <= set(said)
    attributes = [a for outline in outlines for t in outline.objects for (a,) in t.attributes]
    assert sorted(attributes) == sorted(f"colour{n}" for n in range(count))


def test_further_sentences_bring_something_new():
    relations = [(0, "riding", 1, 0.9), (0, "wearing", 2, 0.8), (3, "behind", 1, 0.5)]
    graph = graph_of(["man", "horse", "red hat", "fence"], relations)
    outlines = further(graph, "a man on a horse by a fence", 5, 20)
    assert [triples(outline) for outline in outlines] == [[("man", "wearing", "hat")]]
    assert [obj.article for obj in outlines[0].objects] == ["the", ""]
    assert not further(graph, "a man on a horse by a fence", 5, 3)  # too long to say
    assert not further(graph, "a man in a hat on a horse by a fence", 5, 20)


def test_graphs_that_cannot_be_followed():
    for graph, message in [
        (graph_of([]), "has 0 named boxes"),
        (graph_of(["unknown"]), "has 0 named boxes"),
        (graph_of(["dog"] * 101), "has 101 named boxes"),
        (graph_of(["very_" * 30 + "long"]), "31 words of the graph, but search.max_words is 20"),
    ]:
        with pytest.raises(InputError, match=message):
            plan(graph, Request(follow=True), 20)


def test_an_outline_leaves_out_backward_edges_and_keeps_scores_in_range():
    graph = graph_of([("Dog", 7), "ball"], [(0, "Looking At", 1, -2)])
    outline = Outline.of_graph(AddDirections()(graph))
    assert [(t.name, t.score) for t in outline.objects] == [(("dog",), 1), (("ball",), 1)]
    assert [r[:4] for r in outline.relations] == [(0, ("looking", "at"), 1, 0)]


def test_an_action_becomes_the_verb_and_a_bare_verb_is_inflected():
    boxes = [("standing man", 0.9), "rock", "sleeping cat", ("sitting dog", 0.9)]
    graph = graph_of(boxes, [(0, "on", 1), (2, "sit on", 1), (3, "watches", 2)])
    outlines = plan(graph, Request(follow=True), 20)
    assert [triple for outline in outlines for triple in triples(outline)] == [
        ("man", "standing on", "rock"),
        ("cat", "sitting on", "rock"),
        ("dog", "watches", "cat"),
    ]
    attributes = [obj.attributes for outline in outlines for obj in outline.objects]
    assert list(filter(None, attributes)) == [(("sleeping",),)]  # which was stated


def test_a_description_adds_only_what_is_likely():
    boxes = ["man", "horse", ("hat", 0.5), ("tree", 0.9)]
    outlines = further(graph_of(boxes, [(0, "wearing", 2, 0.6)]), "a man on a horse", 5, 20)
    assert [outline.words() for outline in outlines] == [["tree"]]


def test_a_stated_wearer_stays_the_only_one():
    graph = graph_of(["man", "glove", "hat"], [(0, "wearing", 2, 0.9), (1, "wearing", 2)])
    [outline] = plan(graph, Request(about=[1, 2]), 20)
    assert outline.words() == ["glove", "hat", "wearing"]


def test_namesakes_are_told_apart_in_later_sentences():
    boxes = ["brown dog", "white dog", "ball", "bed", "bed"]
    graph = graph_of(boxes, [(0, "on", 3), (0, "near", 1), (1, "have", 2), (1, "under", 4)])
    _, later = plan(graph, Request(follow=True), 20)
    assert " ".join(plain_sentence(later)) == "the white dog has a ball and is under another bed"


def test_a_description_keeps_the_captions_word_for_a_box():
    graph = graph_of(["person", "hat"], [(0, "wearing", 1, 0.9)])
    [outline] = further(graph, "a man in the snow", 5, 20)
    assert triples(outline) == [("man", "wearing", "hat")]


def test_attributes_are_put_in_order_and_not_said_twice():
    graph = graph_of(["parked metal blue large car", "street"], [(0, "parked on", 1)])
    [outline] = plan(graph, Request(follow=True), 20)
    assert " ".join(plain_sentence(outline)) == "a large blue metal car is parked on a street"


def test_a_lone_box_falls_back_on_its_drawn_relation():
    graph = graph_of(["man", "camera", "tree"], [(0, "holding", 1, 0.6)])
    [outline] = plan(graph, Request(about="camera"), 20)
    assert not triples(outline)
    assert triples(closed_part(graph, outline)) == [("man", "holding", "camera")]
