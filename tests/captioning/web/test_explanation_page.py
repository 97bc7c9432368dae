import json
import re

import pytest
from PIL import Image
from playwright.sync_api import expect
from torch import tensor

import captioning.cli
from captioning import Captioner
from captioning import caption_job as commands
from captioning.config import SearchConfig
from captioning.data.vocabulary import Vocabulary
from captioning.web.explanation import write_page
from relgraph.graph import Names

pytestmark = pytest.mark.slow

SCRIPT = "</script><script>window.ran=1</script>"
FILE_NAME = "<script>window.ran=1<img src=x onerror=window.ran=1> $data.png"


def data_of(folder):
    page = (folder / "explanations.html").read_text("utf-8")
    return json.loads(re.search('id="data">(.*?)</script>', page)[1])


@pytest.fixture(scope="module")
def project(tmp_path_factory, write_photos, region_flags):
    """Photos, their store, and a DUPLEX run that has barely learnt from them."""
    root = tmp_path_factory.mktemp("explain")
    photos = write_photos(root / "photos", 6)
    captions = [f"{i:02d}.png#0\ta plain photo" for i in range(6)]
    (root / "captions.token.txt").write_text("\n".join(captions))
    (photos / "05.png").with_name(FILE_NAME).write_bytes((photos / "05.png").read_bytes())
    command = ["train", "--config", "small", "--captions", root / "captions.token.txt"]
    command += ["--photos", photos, "--store", root / "store", "--out", root / "run"]
    command += ["--graph.labeller", "spatial", "--model.duplex.enabled", "true", "--xe.epochs", 1]
    command += ["--model.width", 16, "--text.min_count", 1, "--search.max_words", 4]
    assert captioning.cli.main([*map(str, command), *region_flags]) == 0
    return root


@pytest.fixture(scope="module")
def tab(browser):
    """One tab for all tests, since starting one costs more than most of them."""
    with browser.new_page(offline=True, reduced_motion="reduce") as page:
        yield page


@pytest.fixture
def visit(tab):
    """Open a folder's page. It must run no user's text, ask for nothing, and log no error."""
    urls, problems = [], []
    listeners = {
        "request": lambda request: request.url in urls or problems.append(request.url),
        "console": lambda line: line.type == "error" and problems.append(line.text),
        "pageerror": lambda error: problems.append(error),
    }
    for event, listener in listeners.items():
        tab.on(event, listener)

    def open_page(folder):
        urls.append((folder / "explanations.html").as_uri())
        tab.set_viewport_size({"width": 1280, "height": 720})
        tab.mouse.move(0, 0)
        tab.goto(urls[-1])
        return tab

    yield open_page
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert tab.evaluate("[window.ran, document.scripts.length]") == [None, 2]
    assert not problems


@pytest.fixture
def explain(replay, build, random_graph, tmp_path):
    """Write a page, without photos, whose names and words are all markup."""

    def write(boxes=4, edges=5, **variant):
        graph = random_graph(boxes, edges, cells=4, image_id=SCRIPT)
        graph.names = Names(("<script>", "<b>&amp;", "<!--"), ("<script>", "$style", "<i>", "`'\""))
        vocabulary = Vocabulary([SCRIPT, *"bcdefg"])
        search, tokens = SearchConfig(min_words=4, max_words=4), tensor([[5, 4, 6, 2]])
        [explanation] = replay(build(**variant), vocabulary, search, [graph], tokens)
        write_page(tmp_path / "explanations.html", [(explanation, None)], "")
        return explanation

    return write


def lights(page, selector):
    read = "all => all.map(element => +element.style.getPropertyValue('--light'))"
    return page.locator(selector).evaluate_all(read)


def relative(values):
    return pytest.approx([value / max(values) for value in values], abs=1e-3)


def check_shown(page, explanation, step):
    word = explanation["words"][step]
    assert page.locator(".word.chosen").all_text_contents() == [word["word"]]
    for branch, weights in word["attention"].items():
        expected = [weights["image"], *weights["cells"], *weights["boxes"]]
        assert lights(page, f".{branch} .lit .region") == relative(expected)
        assert page.locator(f".{branch} li .value").first.inner_text() == f"{max(expected):.0%}"
    boxes, flows = word["attention"]["explicit"]["boxes"], []
    for relation in explanation["relations"]:
        [forward], [backward] = relation["gates"]["forward"], relation["gates"]["backward"]
        flows.append(forward * boxes[relation["object"]] + backward * boxes[relation["subject"]])
    for kind, key, values in (("edge", "relation", flows), ("node", "box", boxes)):
        drawn = page.locator(f".{kind}").evaluate_all(f"all => all.map(e => +e.dataset.{key})")
        expected = [values[number] / max(values) for number in drawn]
        assert drawn
        assert lights(page, f".lit .{kind}") == pytest.approx(expected, abs=1e-3)
    assert lights(page, ".draft span") == relative(word["draft_attention"])
    for key in ("probability", "explicit_share", "draft_gate", "primary_share"):
        shown = re.search(r"\d+%", page.locator(f".meter.{key} .value").inner_text())[0]
        assert shown == f"{word[key]:.0%}"


def test_the_pointer_and_the_keyboard_light_up_a_words_evidence(explain, visit, tmp_path):
    explanation = explain(duplex={})
    page = visit(tmp_path)
    assert page.locator(".lit, .chosen").count() == 0
    assert {"DUPLEX", "Balance", "Edge gates"} <= set(page.locator("dt").all_text_contents())
    assert page.locator("header b").all_inner_texts() == ["explicit branch", "implicit branch"]
    assert page.locator(".list > .heading:first-child").count() == 3
    page.locator(".word").nth(1).hover()
    check_shown(page, explanation, 1)
    page.locator("h1").hover()
    assert page.locator(".lit, .chosen").count() == 0

    for key in ("Tab", "Tab"):  # the first reaches the help
        page.keyboard.press(key)
    check_shown(page, explanation, 0)
    for key in ("Tab", "ArrowRight"):
        page.keyboard.press(key)
    page.locator(".word").first.hover()
    page.locator("h1").hover()  # the focused word comes back
    check_shown(page, explanation, 2)
    page.keyboard.press("Escape")
    assert page.locator(".lit, .chosen").count() == 0


def test_the_attended_box_is_bright_and_revised_words_are_marked(explain, visit, tmp_path):
    explanation = explain(duplex={})
    explanation["boxes"][2]["xyxy"], explanation["draft"] = [0, 0, 30, 25], ["b", "g", "c", "f"]
    explanation["words"][0]["attention"]["implicit"].update(
        image=0, boxes=[0, 0, 1, 0], cells=[0] * 4
    )
    write_page(tmp_path / "explanations.html", [(explanation, None)], "")
    page = visit(tmp_path)
    page.locator(".word").first.focus()
    veil = """canvas => [0.2, 0.3].map(share => canvas.getContext("2d")
        .getImageData(share * canvas.width, 0.2 * canvas.height, 1, 1).data[3])"""
    assert page.locator(".implicit .veil").evaluate(veil) == [0, 255]
    assert page.locator(".draft .changed").all_text_contents() == ["g", "f"]
    assert page.locator(".word.changed").all_text_contents() == [SCRIPT]


def test_a_clicked_word_is_kept_until_it_is_released(explain, visit, tmp_path):
    explanation = explain(duplex={})
    page = visit(tmp_path)
    words = page.locator(".word")
    words.nth(2).click()
    page.locator("h1").click()
    check_shown(page, explanation, 2)
    words.first.hover()
    check_shown(page, explanation, 0)
    page.evaluate("dispatchEvent(new Event('blur')); dispatchEvent(new Event('beforeprint'))")
    page.emulate_media(media="print")
    assert page.locator(".chosen[aria-pressed=true]").all_inner_texts() == ["c"]
    assert page.locator(".lit .tag").first.is_visible()
    page.emulate_media(media="screen")
    words.nth(2).click()
    page.locator("h1").hover()
    assert page.locator(".lit, .chosen").count() == 0

    words.nth(1).press("Enter")
    page.locator("h1").click()
    check_shown(page, explanation, 1)
    page.keyboard.press("Escape")
    assert page.locator(".lit, .chosen").count() == 0


HIDDEN = """frames => frames.flatMap((frame) => {
  const sides = (element) => {
    const { left, top, right, bottom } = element.getBoundingClientRect();
    return [left, top, right, bottom];
  };
  const tags = [...frame.querySelectorAll(".tag rect")];
  const regions = frame.querySelectorAll(".region");
  return tags.map((tag) => {
    const box = sides(regions[tag.parentNode.dataset.region]);
    const under = (place) => tags.reduce((sum, other) => sum + overlap(sides(other), place), 0);
    const inside = overlap(sides(tag), sides(frame));
    return [under(box) / area(box), under(sides(tag)) / inside];
  });
})"""


@pytest.mark.parametrize("width", [1280, 390])
def test_tags_hide_neither_small_boxes_nor_each_other(explain, visit, tmp_path, width):
    explanation = explain(boxes=6)
    places = [(50, 50), (54, 50), (52, 55), (0, 0), (112, 0), (108, 4)]  # in two crowds
    for box, (x, y) in zip(explanation["boxes"], places, strict=True):
        box["xyxy"] = [x, y, x + 8, y + 6]
    shares = [[0.3] * 3 + [0] * 3, [0] * 3 + [0.3] * 3]
    for weights, own in zip(explanation["words"][0]["attention"].values(), shares, strict=True):
        weights.update(image=0.1, boxes=own, cells=[0] * 4)
    write_page(tmp_path / "explanations.html", [(explanation, None)], "")
    page = visit(tmp_path)
    page.locator(".word").first.click()
    page.set_viewport_size({"width": width, "height": 800})
    page.evaluate("new Promise(done => requestAnimationFrame(() => setTimeout(done)))")
    hidden = page.locator(".frame").evaluate_all(HIDDEN)
    assert len(hidden) == 6
    assert max(box for box, _ in hidden) < 0.15
    assert [tag for _, tag in hidden] == pytest.approx([1] * 6, abs=0.02)  # under itself alone


def test_attention_on_the_whole_image_shows_and_the_veil_is_grey(explain, visit, tmp_path):
    explanation = explain()
    explanation["boxes"][0]["xyxy"] = [0, 0, 30, 25]
    weights = explanation["words"][0]["attention"]["implicit"]
    weights.update(image=0.75, boxes=[0.25, 0, 0, 0], cells=[0] * 4)
    write_page(tmp_path / "explanations.html", [(explanation, None)], "")
    page = visit(tmp_path)
    page.locator(".word").first.click()
    assert page.locator(".implicit .tag").first.text_content() == "whole image: 75%"
    pixel = """canvas => [...canvas.getContext("2d").getImageData(399, 399, 1, 1).data]"""
    *colour, alpha = page.locator(".implicit .veil").evaluate(pixel)
    assert alpha == pytest.approx(255 * (1 - 0.75**1.5), abs=1)
    assert all(100 < channel < 180 for channel in colour)


def test_the_list_keeps_to_what_is_drawn_and_says_what_is_not(explain, visit, tmp_path):
    explanation = explain(boxes=16, edges=60)
    for number, relation in enumerate(explanation["relations"]):
        relation["predicate"] = f"p{number}"
    write_page(tmp_path / "explanations.html", [(explanation, None)], "")
    page = visit(tmp_path)
    drawn = page.locator(".edge text").all_text_contents()
    for step, word in enumerate(explanation["words"]):
        page.locator(".word").nth(step).hover()
        listed = [text.strip() for text in page.locator(".graph li em").all_text_contents()]
        boxes = word["attention"]["explicit"]["boxes"]
        _, strongest = max(
            (relation["gates"][way][-1] * boxes[relation[end]], relation["predicate"])
            for relation in explanation["relations"]
            for way, end in (("forward", "object"), ("backward", "subject"))
        )
        assert listed[0] == strongest
        assert set(listed) <= set(drawn)
    assert page.locator(".rest .name").inner_text() == f"{60 - len(drawn)} not drawn"
    absent = page.locator(".absent").inner_text().removeprefix("Boxes not drawn: ").split(", ")
    names = page.locator(".node").all_text_contents() + absent
    assert sorted(names) == sorted(data_of(tmp_path)["scenes"][0]["diagram"]["names"])


@pytest.mark.parametrize("width", [1280, 390])
def test_keys_bring_each_photo_into_view(explain, visit, tmp_path, width):
    write_page(tmp_path / "explanations.html", [(explain(), None)] * 3, "")
    page = visit(tmp_path)
    page.set_viewport_size({"width": width, "height": 720})
    for keys, number in ((["Tab", "Tab"], 0), (["n"], 1), (["Tab"] * 4, 2), (["p", "p"], 0)):
        for key in keys:
            page.keyboard.press(key)
        card = page.locator("article").nth(number)
        for part in (card.locator(".word.chosen"), card.locator(".frame.lit").first):
            expect(part).to_be_in_viewport(ratio=1)
    card.locator(".diagram").scroll_into_view_if_needed()  # on a phone, the caption comes along
    expect(card.locator(".word.chosen")).to_be_in_viewport(ratio=1)


def test_markup_stays_text_and_a_phone_needs_no_scrolling_sideways(explain, visit, tmp_path):
    explanation = explain(boxes=6, edges=30)
    for relation in explanation["relations"][::2]:  # many, since not every edge is drawn
        relation["predicate"] = "<script>"
    write_page(tmp_path / "explanations.html", [(explanation, None)], "")
    page = visit(tmp_path)
    page.set_viewport_size({"width": 340, "height": 700})
    page.locator(".word").nth(1).click()
    assert page.locator("h2").text_content() == page.locator(".chosen").text_content() == SCRIPT
    labels = [name.split()[0] for name in page.locator(".node").all_text_contents()]
    assert sorted(labels) == sorted(box["label"] for box in explanation["boxes"])
    assert "<script>" in labels
    arrows = set(page.locator(".edge text").all_text_contents())
    assert "<script>" in arrows
    assert arrows <= {relation["predicate"] for relation in explanation["relations"]}
    assert page.evaluate("document.documentElement.scrollWidth") == 340


@pytest.mark.parametrize(("boxes", "edges"), [(0, 0), (3, 2)])
def test_a_baseline_has_one_branch_and_no_balance(explain, visit, tmp_path, boxes, edges):
    explain(boxes, edges, encoder="linear", decoder="updown")
    page = visit(tmp_path)
    page.locator(".word").first.hover()
    assert page.locator(".frame.lit.blank").count() == page.locator(".frame").count() == 1
    assert page.locator(".meter b").all_text_contents() == ["Probability"]
    assert page.locator(".node").count() == page.locator(".region.box").count() == boxes
    assert page.locator(".draft, .graph li, header b").count() == 0
    assert page.locator("dt").all_text_contents() == ["Attention"]


def test_the_commands_page_shows_each_photo(cli, project, visit, tmp_path):
    arguments = ["--model", project / "run", "--explain", tmp_path]
    cli("captioning", "caption", project / "photos" / FILE_NAME, *arguments)
    page = visit(tmp_path)
    assert page.locator("h2").text_content() == FILE_NAME
    sizes = page.locator("img").evaluate_all(
        "all => all.map(e => [e.naturalWidth, e.naturalHeight])"
    )
    assert sizes == [list(Image.open(project / "photos" / FILE_NAME).size)] * 2


def test_photos_a_store_and_python_give_the_same_explanation(cli, project, tmp_path):
    model = ["--model", project / "run"]
    cli("captioning", "caption", "--store", project / "store", *model, "--explain", tmp_path)
    stored = data_of(tmp_path)["scenes"][0]
    photo = project / "photos" / stored["image_id"]
    cli("captioning", "caption", photo, *model, "--explain", tmp_path / "photo")
    captioner = Captioner.load(project / "run")
    explanation = captioner.explain(photo)
    assert explanation["caption"] == captioner.caption(photo)
    [shown] = data_of(tmp_path / "photo")["scenes"]
    assert {key: shown[key] for key in explanation} == explanation
    assert (shown["photo"][:23], stored["photo"]) == ("data:image/jpeg;base64,", None)
    for word, same in zip(explanation["words"], stored["words"], strict=True):
        expected = word["attention"]["explicit"]["boxes"]
        assert same["attention"]["explicit"]["boxes"] == pytest.approx(expected, abs=1e-5)


def test_a_full_page_changes_no_caption(cli, project, tmp_path, monkeypatch):
    monkeypatch.setattr(commands, "MAX_EXPLAINED", 2)
    monkeypatch.setattr("captioning.captioner.SEARCH_BATCH", 2)
    command = ["caption", "--store", project / "store", "--model", project / "run", "--json"]
    command += ["--search.method", "sample"]
    printed = cli("captioning", *command, "--explain", tmp_path)
    results, data = json.loads(printed.out), data_of(tmp_path)
    assert results == json.loads(cli("captioning", *command).out)
    assert len(results) > 2
    said = [
        [(row["image_id"], row["caption"]) for row in rows] for rows in (data["scenes"], results)
    ]
    assert said[0] == said[1][:2]
    assert "first 2 images" in data["note"]
    assert "first 2 images" in printed.err


def test_what_cannot_be_explained(cli, project, tmp_path):
    (tmp_path / "broken.jpg").write_text("no photo")
    model, photo = ["--model", project / "run"], project / "photos/00.png"
    for arguments, message in (
        ([photo, *model, *model, "--explain", tmp_path], "one run at a time"),
        ([photo, *model, "--explain", tmp_path / "broken.jpg"], "takes a folder"),
        ([tmp_path / "broken.jpg", *model, "--explain", tmp_path], "not a photo"),
    ):
        assert message in cli("captioning", "caption", *arguments, status=1).err
    assert [path.name for path in tmp_path.iterdir()] == ["broken.jpg"]
    cli("captioning", "caption", tmp_path, photo, *model, "--explain", tmp_path, status=1)
    assert [scene["image_id"] for scene in data_of(tmp_path)["scenes"]] == ["00.png"]


@pytest.mark.parametrize(
    ("words", "order"),
    [("איש BMW 5 לבן", [3, 1, 2, 0]), ("says שלום עולם here", [0, 2, 1, 3])],
)
def test_words_of_both_directions_are_in_reading_order(explain, visit, tmp_path, words, order):
    explanation = explain(duplex={})
    explanation["draft"] = words.split()
    explanation["words"] = [explanation["words"][0] | {"word": word} for word in words.split()]
    write_page(tmp_path / "explanations.html", [(explanation, None)], "")
    page = visit(tmp_path)
    for selector in (".word", ".draft span"):
        lefts = [element.bounding_box()["x"] for element in page.locator(selector).all()]
        assert sorted(range(4), key=lefts.__getitem__) == order
