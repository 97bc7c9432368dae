"""What a user does on the studio's page, and the graph that the tests start from."""

from playwright.sync_api import expect

PATIENCE = 120_000  # milliseconds; a model may be loading, on a busy machine
expect.set_options(timeout=PATIENCE)

VIEWPORT = {"width": 1400, "height": 900}
MARKUP = "<img src=x onerror=window.ran=1>"
ODD_PHOTO = f"c & #{MARKUP}?.jpg"
MAN, CAMERA, TRIPOD = [0, 65, 335, 512], [230, 130, 330, 195], [235, 190, 410, 505]
GRAPH = {
    "width": 512,
    "height": 512,
    "boxes": [
        {"label": "man", "score": 0.9, "xyxy": MAN},
        {"label": "camera", "score": 0.8, "xyxy": CAMERA},
        {"label": "tripod", "score": 0.7, "xyxy": TRIPOD},
    ],
    "relations": [{"subject": 0, "predicate": "holding", "object": 1, "score": 0.6}],
}


def stop_polling(page):
    """The tab learns of another's change only when it saves, as if both had been quick."""
    page.route("**/graph?*known=*", lambda route: route.abort())
    page.wait_for_function("() => !polling")  # a look that is under way could see that change
    return page


def rename(page, old, new):
    node(page, old).click()
    enter(page, "Name", new)


def in_front(page):
    """A tab behind another gets one frame a second, and each click waits for two."""
    page.bring_to_front()
    return page


def settled(page):
    for selector in ("#sentence", ".diagram"):
        expect(page.locator(selector)).to_have_attribute("aria-busy", "false")
    return page


def labels(graph):
    return [box["label"] for box in graph["boxes"]]


def triplets(graph):
    names = labels(graph)
    return [
        f"{names[r['subject']]} {r['predicate']} {names[r['object']]}" for r in graph["relations"]
    ]


def press(page, name):
    in_front(page).get_by_role("button", name=name, exact=True).click()


def node(page, name):
    return settled(in_front(page)).locator(".node", has_text=name)


def enter(page, label, text):
    page.get_by_label(label, exact=True).fill(text)
    page.keyboard.press("Enter")


def point(page, x, y):
    frame = page.locator(".frame").bounding_box()
    return frame["x"] + x / 512 * frame["width"], frame["y"] + y / 512 * frame["height"]


def drag(page, start, end):
    page.mouse.move(*point(page, *start))
    page.mouse.down()
    page.mouse.move(*point(page, *end), steps=3)
    page.mouse.up()


def tab_to(page, text, key="Tab"):
    for _ in range(50):
        page.keyboard.press(key)
        if (
            page.evaluate("document.activeElement.ariaLabel ?? document.activeElement.innerText")
            == text
        ):
            return
    raise AssertionError(f"{key} does not reach {text!r}")
