"""The studio in Chromium, with the starter models, on the demo photo."""

import copy
import json
import queue
import random
import re
import webbrowser
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

import pytest
from PIL import Image
from playwright.sync_api import expect

from captioning import open_studio
from captioning.caption_job import DEMO_PHOTO
from relgraph.io.fingerprint import fingerprint
from relgraph.io.outputs import record_of

from .driving import (
    CAMERA,
    GRAPH,
    MAN,
    MARKUP,
    ODD_PHOTO,
    TRIPOD,
    drag,
    enter,
    labels,
    node,
    point,
    press,
    rename,
    settled,
    stop_polling,
    tab_to,
    triplets,
)

pytestmark = [pytest.mark.slow, pytest.mark.hub]


def test_pointing_at_the_photo_the_graph_or_the_caption_lights_up_the_others(page, caption):
    page.locator(".edge.label").click()
    assert re.search("man.* holding .*camera", caption(page))
    assert page.inner_text("#about") == "about man, camera"

    def lit():
        parts = (".tag", ".node", ".label", "#sentence span", ".row span")
        texts = (
            page.locator(f"{p}:is([data-lit], [data-lit] *)").all_text_contents() for p in parts
        )
        return [[text.split()[-1] for text in own] for own in texts]

    camera = [["camera"], ["camera"], [], ["camera"], []]
    for hover in (
        lambda: page.mouse.move(*point(page, 280, 160)),
        node(page, "camera").hover,
        page.locator("#sentence span", has_text="camera").hover,
    ):
        page.locator("h1").hover()
        assert not any(lit())
        hover()
        assert lit() == camera
        assert page.locator(".region[data-lit]").get_attribute("x") == str(CAMERA[0])
    page.locator("#sentence [data-relation]").hover()
    both = ["man", "camera"]
    assert lit() == [both, both, ["holding"], ["man", "holding", "camera"], ["camera"]]

    page.mouse.click(*point(page, 380, 400))
    assert "tripod" in caption(page)
    node(page, "camera").click(modifiers=["Shift"])
    assert "tripod" in caption(page) and "camera" in caption(page)
    page.locator("#board").click(position={"x": 5, "y": 5})
    assert settled(page).inner_text("#about").startswith("of the photo")
    press(page, "Say the whole graph")
    assert all(word in caption(page) for word in ("man", "holding", "camera", "tripod"))
    assert page.locator("[data-act=undo]").get_attribute("aria-disabled") == "true"


def test_boxes_are_renamed_moved_drawn_and_deleted_with_the_mouse(page, saved, caption):
    node(page, "camera").click()
    page.get_by_label("Name", exact=True).fill(" brass  telescope")
    node(page, "man").click()  # leaving the field is enough, and the click still counts
    assert labels(saved(page)) == ["man", "brass telescope", "tripod"]
    assert page.get_by_label("Name", exact=True).input_value() == "man"
    page.keyboard.press("Escape")
    assert "brass telescope" in caption(page)
    node(page, "telescope").click()
    page.locator(".names .chip", has_text=re.compile("^camera$")).click()
    assert saved(page)["boxes"][1] == GRAPH["boxes"][1] | {"stated": True}

    drag(page, (280, 160), (300, 20))  # as far as the top
    assert saved(page)["boxes"][1]["xyxy"] == pytest.approx([250, 0, 350, 65], abs=1)
    drag(page, (350, 65), (200, 100))  # a corner, past its opposite
    assert saved(page)["boxes"][1]["xyxy"] == pytest.approx([200, 0, 250, 100], abs=1)

    press(page, "Draw a box")
    drag(page, (260, 190), (150, 65))  # on top of the man
    assert saved(page)["boxes"][3]["xyxy"] == pytest.approx([150, 65, 260, 190], abs=1)
    expect(page.locator(".names .chip").first).to_have_text(re.compile("man|hair|head|face"))
    page.keyboard.type("head\n")
    assert "head" in caption(page)

    node(page, "camera").click()
    press(page, "Delete")
    assert (labels(saved(page)), triplets(saved(page))) == (["man", "tripod", "head"], [])
    press(page, "Undo")
    assert triplets(saved(page)) == ["man holding camera"]
    press(page, "Redo")
    assert (
        page.locator(".tag").all_text_contents() == labels(saved(page)) == ["man", "tripod", "head"]
    )


def test_relations_and_attributes_are_edited_with_the_mouse(page, saved, caption):
    node(page, "camera").click()
    press(page, "Add a relation")
    page.locator(".tag", has_text="tripod").click()
    press(page, "on")  # a suggestion
    assert triplets(saved(page)) == ["man holding camera", "camera on tripod"]
    press(page, "Reverse")
    enter(page, "Predicate", "carrying")
    assert saved(page)["relations"][1] == {
        "subject": 2,
        "predicate": "carrying",
        "object": 1,
        "stated": True,
    }
    assert re.search("tripod.* carrying .*camera", caption(page))

    node(page, "man").click()
    node(page, "camera").click(modifiers=["Shift"])
    page.get_by_label("Predicate", exact=True).fill("using")
    press(page, "Add")
    assert re.search("man.* using .*camera", caption(page))
    assert settled(page).locator(".label").all_text_contents() == ["holding", "carrying", "using"]
    page.locator(".row", has_text="holding").click()
    press(page, "Delete")
    assert triplets(saved(page)) == ["tripod carrying camera", "man using camera"]

    node(page, "camera").click()
    press(page, "black")  # a suggestion
    page.get_by_label("New attribute").fill("old")
    press(page, "Add")
    enter(page, "Attribute 1", "red")
    assert saved(page)["boxes"][1]["attributes"] == ["red", "old"]
    press(page, "Delete old")
    assert saved(page)["boxes"][1]["attributes"] == ["red"]
    assert "red camera" in caption(page)
    assert node(page, "camera").locator(".note").text_content() == "red"


def test_a_typed_name_is_found_and_the_figure_is_saved(page, saved, caption):
    page.get_by_label("Look for a name or phrase").fill("coat")
    press(page, "Find")
    page.locator("[data-act=take][data-place='0']").first.click()
    x1, y1, x2, y2 = saved(page)["boxes"][3]["xyxy"]
    assert x1 < 100 < x2 < 350 and 100 < y1 < 300 < y2  # the man's
    assert "coat" in caption(page)
    files = {}
    for kind in ("png", "svg", "pdf"):
        with page.expect_download() as download:
            press(page, kind.upper())
        assert download.value.suggested_filename == f"a.jpg.{kind}"
        files[kind] = download.value.path()
    assert Image.open(files["png"]).format == "PNG"
    assert files["pdf"].read_bytes().startswith(b"%PDF")
    texts = re.findall(">([^<>]+)</text>", files["svg"].read_text())
    assert {"man", "holding", "camera", "tripod", "coat"} <= set(texts)
    assert caption(page) in " ".join(" ".join(texts).split())


def test_the_keyboard_alone_corrects_a_graph(page, saved, caption):
    keys = page.keyboard
    tab_to(page, "camera")
    assert page.locator(".node[data-lit]").text_content() == "camera"
    keys.press("Enter")
    keys.type("ekite\n")
    assert "kite" in caption(page)
    for key in ("ArrowRight", "ArrowRight", "Shift+ArrowDown"):
        keys.press(key)
    assert saved(page)["boxes"][1]["xyxy"] == pytest.approx([240.2, 130, 340.2, 200.1], abs=0.1)
    keys.press("Control+z")  # all three steps
    assert saved(page)["boxes"][1] == GRAPH["boxes"][1] | {"label": "kite", "stated": True}
    tab_to(page, "New attribute")
    keys.type("red\n")
    keys.press("Escape")

    keys.type("b\nbird\nl")  # a box, its name, and a relation from it
    tab_to(page, "kite")
    keys.type("\nunder\nr")
    assert triplets(saved(page)) == ["man holding kite", "kite under bird"]
    assert re.search("red kite.* under .*bird", caption(page))
    keys.press("Delete")
    assert triplets(saved(page)) == ["man holding kite"]
    keys.press("Control+z")
    assert len(triplets(saved(page))) == 2
    keys.press("Control+y")
    assert len(triplets(saved(page))) == 1

    keys.type("fcoat\n")
    expect(page.locator("#found button").first).to_be_focused()  # it would rename the man
    keys.press("Tab")
    keys.press("Enter")
    assert labels(saved(page))[-1] == "coat"
    keys.press("n")
    expect(page.locator(".current")).to_have_text("b.jpg")
    settled(page).keyboard.press("a")
    assert all(box["stated"] for box in saved(page, "b.jpg")["boxes"])
    keys.press("p")
    expect(page.locator("#objects")).to_contain_text("bird")
    keys.press("Control+z")  # each photo keeps its history
    assert labels(saved(page))[-1] == "bird"


def test_a_folder_is_gone_through_and_names_stay_text(page, saved, root, caption):
    press(page, "Next photo")
    expect(page.locator("#position")).to_have_text("2 of 4")
    assert "camera" in caption(page) and "man" in page.locator(".tag").all_text_contents()
    assert page.inner_text("#saved") == "Draft" and not (root / "out" / "b.jpg.json").exists()

    press(page, "b.jpg")
    expect(page.locator("#thumbnails button")).to_have_text(["a.jpg", "b.jpg", ODD_PHOTO, "d.jpg"])
    page.get_by_label("Part of a name").fill("& #<")
    expect(page.locator("#thumbnails button")).to_have_count(1)
    page.locator("#thumbnails button").click()
    expect(page.locator(".current")).to_have_text(ODD_PHOTO)
    node(page, "tripod").first.click()
    enter(page, "Name", MARKUP)
    enter(page, "New attribute", "</text><b>")
    settled(page).locator(".row").first.click()
    enter(page, "Predicate", "<script>window.ran=1</script>")
    assert MARKUP in labels(saved(page, ODD_PHOTO))
    page.reload()  # on the same photo
    assert MARKUP in settled(page).locator("#objects button").all_inner_texts()
    assert "<script>window.ran=1<…" in page.locator(".label").all_text_contents()
    assert page.locator("img").count() == 1

    press(page, "Next photo")
    expect(page.locator("#notices")).to_contain_text("d.jpg: not a photo")
    press(page, "Previous photo")
    expect(page.locator("#notices")).to_be_empty()
    settled(page).set_viewport_size({"width": 390, "height": 800})
    page.wait_for_function("() => document.documentElement.scrollWidth === 390")


def test_two_tabs_edits_are_merged_and_both_show_the_file(open_tab, saved):
    first, second = open_tab(), stop_polling(open_tab())
    node(first, "man").click()
    press(first, "Delete")  # which renumbers the other boxes
    rename(first, "camera", "telescope")
    saved(first)
    node(second, "camera").click()
    node(second, "tripod").click(modifiers=["Shift"])
    enter(second, "Predicate", "on")
    assert triplets(saved(second)) == ["telescope on tripod"]
    for page in (first, second):
        expect(page.locator(".row")).to_have_text(["telescope on tripod"])
        expect(page.locator("#merged")).to_contain_text("another tab")
        expect(page.locator("#notices")).to_be_empty()
    press(first, "Undo")  # only its own change
    assert triplets(saved(first)) == ["camera on tripod"]
    press(first, "Undo")
    assert sorted(triplets(saved(first))) == ["camera on tripod", "man holding camera"]


def test_a_clash_is_held_over_a_reload_and_put_back_on_top_of_the_others_edits(open_tab, saved):
    first, second = open_tab(), stop_polling(open_tab())
    rename(first, "camera", "telescope")
    rename(first, "tripod", "stand")
    saved(first)
    rename(second, "camera", "kite")
    expect(second.locator("#notices")).to_contain_text("where they clash: kite")
    expect(second.locator("#saved")).to_have_text("Not saved")
    second.reload()
    rename(first, "man", "boy")
    assert labels(saved(first)) == ["boy", "telescope", "stand"]
    expect(second.locator("#notices")).to_contain_text("where they clash: kite")
    press(second, "Put mine back")
    assert labels(saved(second)) == ["boy", "kite", "stand"]
    for page in (first, second):
        expect(page.locator("#objects button")).to_have_text(["boy", "kite", "stand"])


def test_a_deletion_does_not_take_the_other_tabs_new_work_along(open_tab, saved):
    first, second = open_tab(), stop_polling(open_tab())
    node(first, "camera").click()
    enter(first, "New attribute", "old")
    saved(first)
    node(second, "camera").click()
    press(second, "Delete")
    expect(second.locator("#notices")).to_contain_text("deleting old camera, man holding camera")
    press(second, "Keep theirs")
    assert triplets(saved(second)) == ["man holding camera"]
    assert saved(second)["boxes"][1]["attributes"] == ["old"]


def test_a_notice_names_all_that_putting_mine_back_would_do(open_tab, saved):
    first, second = open_tab(), stop_polling(open_tab())
    rename(first, "camera", "telescope")
    rename(first, "tripod", "stand")
    saved(first)
    second.route("**/graph?*", lambda route: route.abort())
    rename(second, "camera", "kite")
    node(second, "tripod").click()
    press(second, "Delete")
    expect(second.locator("#saved")).to_have_text("Not saved")
    second.unroute_all()
    expect(second.locator("#notices")).to_contain_text("where they clash")
    assert "clash: kite; deleting stand." in second.inner_text("#notices")


def test_merging_gives_what_making_both_edits_in_turn_gives(page):
    """Each side edits other parts. The file, which has no keys, comes with its rows shuffled."""
    rng, cases = random.Random(0), []

    def edited(graph, edits):
        graph = copy.deepcopy(graph)
        for kind, key, part, value in edits:
            rows = {row["key"]: row for row in graph[kind]}
            if part == "add":
                graph[kind].append(value | {"key": key, "stated": True})
            elif part == "delete":
                graph[kind].remove(rows[key])
            else:
                rows[key] |= {part: value, "stated": True}
        left = {box["key"] for box in graph["boxes"]}
        graph["relations"] = [r for r in graph["relations"] if {r["subject"], r["object"]} <= left]
        return graph

    def box(key):
        place = [100 * key, 0, 100 * key + 80, 80]
        return {"label": rng.choice("ab"), "score": rng.random(), "xyxy": place, "attributes": []}

    def link(subject, predicate, target):
        return {"subject": subject, "predicate": predicate, "object": target}

    for _ in range(200):
        boxes = [box(key) | {"key": key, "stated": False} for key in range(5)]
        links = [link(key, "on", key + 1) | {"key": key, "stated": False} for key in range(4)]
        base = {"width": 999, "height": 99, "reviewed": False, "boxes": boxes, "relations": links}
        edits = [("boxes", key, "label", "new") for key in range(4)]
        edits += [("boxes", key, "attributes", ["red"]) for key in range(4)]
        edits += [("boxes", key, "xyxy", [100 * key, 5, 100 * key + 80, 85]) for key in range(4)]
        edits += [("relations", 0, "predicate", "by"), ("relations", 1, "delete", None)]
        edits += [("relations", 9, "add", link(3, "under", 0)), ("boxes", 8, "add", box(8))]
        edits = rng.sample([*edits, ("boxes", 4, "delete", None)], 8)
        theirs = edited(base, edits[:4])
        rng.shuffle(theirs["boxes"]), rng.shuffle(theirs["relations"])
        cases.append([base, theirs, edited(base, edits[4:]), edited(base, edits)])
    results = page.evaluate(
        """(cases) => cases.map(([base, file, mine, expected]) => {
          let key = 100;
          const theirs = rekeyed(fromFile(asFile(file)), base, () => key++);
          return [merge(base, theirs, mine), merge(base, mine, theirs), expected].map(asFile);
        })""",
        cases,
    )

    def unordered(graph):
        rows = [json.dumps(box, sort_keys=True) for box in graph["boxes"]]
        return sorted(rows), sorted(
            (rows[r["subject"]], r["predicate"], rows[r["object"]], r["stated"])
            for r in graph["relations"]
        )

    for one_way, other_way, expected in results:
        assert unordered(one_way) == unordered(other_way) == unordered(expected)


def test_accept_always_writes_and_states_only_what_this_tab_showed(page, saved, root):
    file, _ = root / "out" / "a.jpg.json", stop_polling(page)
    file.write_text(file.read_text().replace("tripod", "ladder"))  # as by another model
    press(page, "Accept")
    stated = {box["label"]: box["stated"] for box in saved(page)["boxes"]}
    assert stated == {"man": True, "camera": True, "ladder": False}
    expect(page.locator("#review")).to_have_text("To review")
    press(page, "Accept")
    accepted = saved(page)
    assert accepted["reviewed"] and accepted["fingerprint"] == fingerprint(DEMO_PHOTO)
    assert [(box["stated"], box["score"]) for box in accepted["boxes"]] == [
        (True, box["score"]) for box in GRAPH["boxes"]
    ]
    file.unlink()
    press(page, "Accept")
    assert saved(page)["reviewed"]
    assert sorted(saved(page)["boxes"], key=str) == sorted(accepted["boxes"], key=str)


def test_a_commands_file_keeps_its_weak_guesses_and_they_stay_guesses(cli, open_tab, saved, root):
    (file := root / "out" / "a.jpg.json").unlink()
    cli("relgraph", "graph", root / "photos" / "a.jpg", "--out", root / "out", "--format", "json")
    before = file.read_bytes()
    total, page = len(json.loads(before)["relations"]), open_tab()
    shown = page.locator(".row").count()
    assert 0 < shown < total
    assert (page.inner_text("#saved"), page.inner_text("#review")) == ("Draft", "To review")
    page.locator("#objects button").first.click()
    enter(page, "Name", "photographer")
    assert len(saved(page)["relations"]) == total
    press(page, "Undo")
    expect(page.locator("#saved")).to_have_text("Draft")
    assert file.read_bytes() == before and record_of(file)

    predicates = sorted(text.strip() for text in page.locator(".row em").all_inner_texts())
    press(page, "Accept")
    relations = saved(page)["relations"]
    assert sorted(r["predicate"] for r in relations if r["stated"]) == predicates
    assert len(relations) == total
    page.reload()
    assert settled(page).locator(".row").count() == shown
    page.get_by_role("button", name=f"Show {total - shown} weak guess").click()
    expect(page.locator(".row")).to_have_count(total)


def test_an_edited_draft_keeps_its_relations_saliences(open_tab, saved, root):
    (root / "out" / "a.jpg.json").unlink()
    (page := open_tab()).locator("#objects button").first.click()
    enter(page, "Name", "photographer")
    relations = saved(page)["relations"]
    assert relations and all(0 < relation["salience"] < 1 for relation in relations)


def test_the_first_graph_does_not_wait_for_the_list_of_photos(page):
    page.route("**/photos?*", lambda _route: None)  # which opens each reviewed photo
    page.reload()
    expect(page.locator("#position")).to_have_text("1 of 4")
    expect(page.locator(".row")).to_have_count(1)


def test_the_list_shows_what_is_left_to_review(page, saved):
    rename(page, "camera", "kite")
    assert not saved(page)["reviewed"]
    press(page, "Next photo")
    expect(page.locator(".current")).to_have_text("b.jpg")
    press(settled(page), "Accept")
    draft = saved(page, "b.jpg")
    assert draft["terms"] and draft["fingerprint"] == fingerprint(DEMO_PHOTO)
    expect(page.locator("#review")).to_have_text("Reviewed")
    press(page, "b.jpg")
    page.get_by_label("Which photos").select_option("Left to review")
    expect(page.locator("#thumbnails button")).to_have_text(["a.jpgEdited", ODD_PHOTO, "d.jpg"])
    page.get_by_label("Which photos").select_option("Reviewed")
    expect(page.locator("#thumbnails button")).to_have_text(["b.jpgReviewed"])


@pytest.mark.parametrize("cause", ["another photo", "rotated"])
def test_the_graph_of_another_photo_is_refused_and_left_alone(page, root, cause):
    photo = Image.open(DEMO_PHOTO)
    other = photo.rotate(90) if cause == "rotated" else photo.crop((256, 256, 512, 512))
    content = GRAPH | {"image_id": "a.jpg", "reviewed": True, "fingerprint": fingerprint(other)}
    (file := root / "out" / "a.jpg.json").write_text(json.dumps(content))
    expect(page.locator("#notices")).to_contain_text(cause)  # in a tab that was open already
    press(page, "Accept")
    expect(page.locator("#saved")).to_have_text("Not saved")
    press(page, "Discard my changes")
    expect(page.locator("#notices")).to_have_text(re.compile(rf"^\S*a.jpg.json: does not.*{cause}"))
    expect(page.locator("#notices")).to_contain_text("choose another --out")
    assert page.locator(".region").count() == 0
    page.keyboard.press("a")
    press(page, "a.jpg")
    expect(page.locator("#thumbnails button").first).to_have_text("a.jpgRefused")
    assert json.loads(file.read_text()) == content


def test_a_save_whose_answer_is_lost_is_not_taken_for_anothers(page, saved):
    def lose_answer(route):
        route.fetch()
        route.abort()

    node(stop_polling(page), "camera").click()
    page.route(re.compile(r"/graph\?photo=a.jpg&token"), lose_answer, times=1)
    enter(page, "Name", "kite")
    expect(page.locator("#saved")).to_have_text("Not saved")
    enter(page, "Name", "bird")
    assert labels(saved(page))[1] == "bird"


def test_a_change_that_cannot_be_saved_says_so_and_waits(page, saved):
    page.route("**/graph?*", lambda route: route.abort())
    node(page, "tripod").click()
    press(page, "Delete")
    expect(page.locator("#saved")).to_have_text("Not saved")
    press(page, "Next photo")
    expect(page.locator(".current")).to_have_text("b.jpg")
    page.unroute("**/graph?*")
    expect(page.locator("#notices")).not_to_contain_text("a.jpg is not saved")
    press(page, "Previous photo")
    assert labels(saved(page)) == ["man", "camera"]


def test_a_hand_edited_file_keeps_its_own_values(open_tab, saved, root):
    pairs = [(a, b) for a in range(3) for b in range(3)]
    weak = [{"subject": a, "predicate": "by", "object": b, "score": 0.1 - a / 99} for a, b in pairs]
    man = {
        "label": "man",
        "score": 0.5,
        "xyxy": [0, 65.123456789, 335, 512],
        "attributes": {"a": 1},
        "id": 2**60 + 1,  # which JavaScript would round
    }
    boxes = [man, GRAPH["boxes"][1] | {"label": ""}, GRAPH["boxes"][2]]
    graph = GRAPH | {"image_id": "a.jpg", "boxes": boxes, "relations": GRAPH["relations"] + weak}
    (root / "out" / "a.jpg.json").write_text(json.dumps(graph | {"project": ["mine", 1.0]}))
    page = open_tab()
    press(page, "Show 9 weak guesses")
    expect(page.locator(".label")).to_have_count(7)
    expect(page.locator("#others .row")).to_have_count(3)
    page.locator(".row", has_text="man holding ?").click()
    expect(page.locator(".predicates .chip").first).to_be_visible()
    press(page, "Delete them")
    assert saved(page)["boxes"][0] == man | {"stated": False}
    assert triplets(saved(page)) == ["man holding unknown"]
    press(page, "Undo")
    press(page, "Accept")  # with the weak guesses in view
    assert [row["stated"] for row in saved(page)["boxes"] + saved(page)["relations"]] == [True] * 13
    assert saved(page)["project"] == ["mine", 1.0]


def test_a_click_after_typing_lands_where_it_was_aimed(page, saved):
    def click(locator):  # as slowly as a hand does, so that the save is answered meanwhile
        locator.click(delay=200)

    node(page, "camera").click()
    suggestion = page.locator(".names .chip").nth(1)
    word = suggestion.inner_text()
    page.get_by_label("Name", exact=True).fill("xy")
    click(suggestion)
    assert labels(saved(page))[1] == word
    for word in ("red", "wooden", "small"):
        enter(page, "New attribute", word)
    page.get_by_label("Attribute 1").fill("")
    click(page.get_by_label("Delete red"))
    page.get_by_label("Attribute 1").fill("")
    click(page.get_by_label("Attribute 2"))
    page.keyboard.press("End")
    page.keyboard.type("ish\n")
    assert saved(page)["boxes"][1]["attributes"] == ["smallish"]

    page.get_by_label("Name", exact=True).fill("zebra")
    with page.expect_event("dialog") as asked:  # leaving would lose it
        page.close(run_before_unload=True)
    asked.value.dismiss()


def test_a_drag_stays_with_its_photo_and_undo_brings_the_draft_back(page, saved, root):
    page.mouse.move(*point(page, 280, 160))
    page.mouse.down()
    page.mouse.move(*point(page, 300, 200))
    page.evaluate("() => { act('next'); act('next'); }")  # faster than the server answers
    expect(page.locator(".current")).to_have_text(ODD_PHOTO)
    settled(page).mouse.move(*point(page, 320, 220))
    page.mouse.up()
    assert page.inner_text("#saved") == "Draft"
    press(page, "Accept")
    assert saved(page, ODD_PHOTO)["image_id"] == ODD_PHOTO
    press(page, "Undo")
    expect(page.locator("#saved")).to_have_text("Draft")
    assert [file.name for file in (root / "out").iterdir()] == ["a.jpg.json"]
    assert json.loads((root / "out" / "a.jpg.json").read_text())["boxes"] == GRAPH["boxes"]


def test_a_double_click_acts_once(page, saved):
    node(page, "camera").click()
    suggestion = page.locator(".names .chip").first
    word = suggestion.inner_text()
    suggestion.dblclick(delay=30)
    assert labels(saved(page))[1] == word
    for word in ("red", "wooden", "small"):
        enter(page, "New attribute", word)
    page.get_by_label("Delete red").dblclick(delay=30)
    assert saved(page)["boxes"][1]["attributes"] == ["wooden", "small"]
    page.locator(".row", has_text="holding").click()
    page.get_by_role("button", name="Reverse").dblclick(delay=30)
    assert saved(page)["relations"][0]["subject"] == 1
    page.get_by_role("button", name="Undo").dblclick(delay=30)  # which is meant to be repeated
    assert saved(page)["relations"][0]["subject"] == 0
    assert saved(page)["boxes"][1]["attributes"] == ["red", "wooden", "small"]

    page.locator("#objects button", has_text="man").first.click()
    press(page, "Add a relation")
    page.locator("#objects button", has_text="tripod").last.dblclick(delay=30)
    page.keyboard.type("near\n")  # into the field, and not as the keys N, E, A and R
    assert triplets(saved(page))[-1] == "man near tripod"


def test_an_answer_that_comes_during_a_click_moves_nothing(page, saved):
    node(page, "camera").click()
    enter(page, "Name", "zebra")
    suggestion = settled(page).locator(".attributes .chip").first
    page.wait_for_function("() => !answers.suggestions.current().stale")
    waiting = []
    page.route("**/suggestions?*", lambda route: waiting.append(route))
    word = suggestion.inner_text()
    with page.expect_request("**/suggestions?*"):
        page.keyboard.press("ArrowUp")
    suggestion.hover()
    page.mouse.down()
    waiting[0].fulfill(json={"names": [], "attributes": ["something else"]})
    page.wait_for_function("() => !answers.suggestions.current().stale")
    page.mouse.up()
    assert saved(page)["boxes"][1].get("attributes") == [word]


def test_delete_and_the_arrows_act_only_where_the_focus_is(page, saved):
    node(page, "camera").click()
    enter(page, "New attribute", "red")
    for move_focus in (
        page.get_by_label("Delete red").click,
        page.get_by_role("button", name="Help").focus,
        page.locator("#objects button", has_text="tripod").focus,
        page.locator("h1").click,
    ):
        move_focus()
        for key in ("ArrowRight", "Shift+ArrowDown", "Backspace", "Delete"):
            page.keyboard.press(key)
        assert [box["xyxy"] for box in saved(page)["boxes"]] == [MAN, CAMERA, TRIPOD]
    node(page, "camera").click()
    page.keyboard.press("ArrowRight")
    assert saved(page)["boxes"][1]["xyxy"][0] == pytest.approx(235.1)
    page.locator("#objects button", has_text="tripod").click()
    page.keyboard.press("Delete")
    assert labels(saved(page)) == ["man", "camera"]


def test_typed_text_is_kept_on_leaving_its_field(page, saved):
    node(page, "camera").click()
    page.get_by_label("New attribute").fill("old")
    node(page, "man").click()
    page.get_by_label("New attribute").fill("tall")
    page.keyboard.press("Tab")  # to its button
    page.keyboard.press("Tab")
    page.get_by_label("New attribute").fill("unwanted")
    page.keyboard.press("Escape")
    assert [box.get("attributes") for box in saved(page)["boxes"]] == [["tall"], ["old"], None]
    node(page, "tripod").click(modifiers=["Shift"])
    page.get_by_label("Predicate", exact=True).fill("behind")
    press(page, "Next photo")
    expect(page.locator(".current")).to_have_text("b.jpg")
    press(page, "Previous photo")
    assert triplets(saved(page)) == ["man holding camera", "man behind tripod"]


def test_a_clicked_suggestion_completes_the_typed_word(page, saved):
    node(page, "camera").click()
    suggestion = settled(page).locator(".attributes .chip").first
    word = suggestion.inner_text()
    page.get_by_label("New attribute").fill(word[:2])
    suggestion.click()
    assert saved(page)["boxes"][1]["attributes"] == [word]


def test_a_word_is_not_cut_in_two_by_a_look_at_another_window(page, saved):
    devtools = page.context.new_cdp_session(page)
    devtools.send("Emulation.setFocusEmulationEnabled", {"enabled": False})
    node(page, "tripod").click()
    page.get_by_label("New attribute").fill("woo")
    (other := page.context.new_page()).bring_to_front()
    page.wait_for_function("() => !document.hasFocus()", polling=50)
    page.bring_to_front()
    page.keyboard.type("den\n")
    assert saved(page)["boxes"][2]["attributes"] == ["wooden"]
    other.close()
    devtools.send("Emulation.setFocusEmulationEnabled", {"enabled": True})


def test_an_attribute_that_is_being_retyped_can_be_deleted_or_tabbed_past(page, saved):
    node(page, "camera").click()
    for word in ("red", "small"):
        enter(page, "New attribute", word)
    page.get_by_label("Attribute 1").fill("dark")
    page.keyboard.press("Tab")
    page.keyboard.press("Tab")
    assert page.evaluate("document.activeElement.ariaLabel") == "Attribute 2"
    page.keyboard.type("lar")
    press(page, "Delete small")
    assert saved(page)["boxes"][1]["attributes"] == ["dark"]


def test_a_triple_click_selects_text(page):
    page.locator(".hint").click(click_count=3)
    assert page.evaluate("String(getSelection())").strip() == page.inner_text(".hint")


def test_the_browser_gets_the_token_from_a_private_file(browser, root, monkeypatch):
    opened = queue.Queue()
    monkeypatch.setattr(webbrowser, "open", opened.put)
    with open_studio(root / "photos", root / "other") as studio, browser.new_page() as page:
        address = opened.get(timeout=60)
        assert studio.url.partition("token=")[2] not in address
        file = Path(url2pathname(urlsplit(address).path))
        assert (file.stat().st_mode & 0o077, file.parent.stat().st_mode & 0o077) == (0, 0)
        page.goto(address, wait_until="commit")
        expect(page.locator(".current")).to_have_text("a.jpg")
    assert not file.parent.exists()


@pytest.mark.usefixtures("open_tab")
def test_port_80_works_although_browsers_leave_it_out(launch_browser, studio, saved):
    own = urlsplit(studio.url)  # every connection goes there, whatever port the page believes in
    with launch_browser(f"--host-resolver-rules=MAP * {own.netloc}", "--no-proxy-server") as mapped:
        page = mapped.new_page()
        assert page.goto(f"http://127.0.0.1:80/?{own.query}").status == 200
        assert page.evaluate("location.host") == "127.0.0.1"
        node(page, "camera").click()
        enter(page, "Name", "kite")
        assert labels(saved(page))[1] == "kite"
