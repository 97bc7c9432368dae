"""Correcting a made-up subject, pressing Learn, and getting better drafts."""

import json

import pytest
import torch
from playwright.sync_api import expect

import relgraph.cli
from captioning import open_studio
from captioning.web.learning import doubt
from relgraph.geometry import iou

from .driving import PATIENCE, VIEWPORT, drag, enter, labels, node, press, settled, triplets


def shown(page):
    return settled(page).evaluate("() => asFile(shownGraph())")


def correct(page, truth):
    """Delete the draft's boxes, draw the true ones, relate the first two, and accept."""
    for _ in shown(page)["boxes"]:
        page.locator("#objects .pill").first.click()
        page.keyboard.press("Delete")
    for box in truth["boxes"]:
        press(page, "Draw a box")
        drag(page, box["xyxy"][:2], box["xyxy"][2:])
        enter(page, "Name", box["label"])
        page.keyboard.press("Escape")
    side = 1 + (truth["boxes"][0]["xyxy"][0] > truth["boxes"][2]["xyxy"][0])
    node(page, f"O-Ring {side}").click()
    node(page, f"dax {side}").click(modifiers=["Shift"])
    enter(page, "Predicate", "crowns")
    press(page, "Accept")
    expect(page.locator("#saved")).to_have_text("Saved")


def is_right(graph, truth):
    if sorted(labels(graph)) != sorted(labels(truth)):
        return False
    ours, true = (torch.tensor([box["xyxy"] for box in g["boxes"]]) for g in (graph, truth))
    found = iou(true[:, None], ours).amax(-1).min() > 0.7
    return found and triplets(graph) == triplets(truth)


@pytest.mark.hub
@pytest.mark.slow
def test_correct_learn_and_find_better_drafts(hub, browser, write_parts, tmp_path):
    photos, out = tmp_path / "photos", tmp_path / "out"
    truth = {graph["image_id"]: graph for graph in write_parts(photos, range(10))}
    (photos / "10.png").write_text("no photo")
    [outside] = write_parts(tmp_path / "elsewhere", [11])  # which the studio may not read
    (photos / "11.png").symlink_to(tmp_path / "elsewhere" / "11.png")
    out.mkdir()
    (out / "11.png.json").write_text(json.dumps(outside))
    flags = [photos / "08.png", photos / "09.png", "--format", "json", "--out", out]
    assert relgraph.cli.main(["graph", *map(str, flags)]) == 0
    edited = json.loads((out / "09.png.json").read_text()) | {"note": "mine"}
    (out / "09.png.json").write_text(json.dumps(edited))

    with (
        open_studio(photos, out, browser=False) as studio,
        browser.new_context(viewport=VIEWPORT) as context,
    ):
        context.set_default_timeout(PATIENCE)
        (page := context.new_page()).goto(studio.url)
        press(settled(page), "Learn")
        expect(page.locator("#notices")).to_contain_text("accept at least 2 photos")
        correct(page, truth["00.png"])
        for name in list(truth)[2:7]:
            (out / f"{name}.json").write_text(json.dumps(truth[name]))
        press(page, "Next photo")
        expect(page.locator(".current")).to_have_text("01.png")
        assert not is_right(shown(page), truth["01.png"])

        press(page, "Learn")
        expect(page.get_by_role("progressbar")).to_be_visible()
        expect(page.locator("#learnt")).to_contain_text("Learnt from 6 photos")
        expect(page.locator("#objects")).to_contain_text("O-Ring")
        assert is_right(shown(page), truth["01.png"])
        node(page, "dax 1").click()
        expect(page.locator("#editor .chip").first).to_be_visible()
        assert "O-Ring" in page.locator("#editor .chip").all_inner_texts()

        press(page, "Open the most doubtful photo")
        generator = relgraph.SceneGraphGenerator(out / ".taught")
        left = ["01.png", "07.png", "08.png"]
        for name in [*sorted(left, key=lambda name: -doubt(generator(photos / name))), "09.png"]:
            expect(page.locator(".current")).to_have_text(name)
            assert is_right(shown(page), truth[name]) == (name != "09.png")
            press(page, "Next photo")

    assert json.loads((out / "09.png.json").read_text()) == edited
    assert not (out / "07.png.json").exists()
    with open_studio(photos / "07.png", out, browser=False) as studio, browser.new_page() as page:
        page.goto(studio.url)
        assert is_right(shown(page), truth["07.png"])


@pytest.mark.parametrize(
    ("sure", "doubtful"),
    [([0.99] * 30, [0.99, 0.5]), ([0.9, 0.9], [0.1]), ([0.9, 0.05], [])],
)
def test_doubt_is_not_the_number_of_boxes(random_graph, sure, doubtful):
    graphs = [random_graph(len(scores)) for scores in (sure, doubtful)]
    for graph, scores in zip(graphs, (sure, doubtful), strict=True):
        graph["box"].score = torch.tensor(scores)
    assert doubt(graphs[0]) < doubt(graphs[1])
