"""The studio's main jobs in a stock Firefox, which Playwright cannot drive and Marionette can."""

import json
import shutil
import socket

import pytest
from PIL import Image

from .driving import GRAPH, PATIENCE, labels, triplets

pytestmark = [pytest.mark.slow, pytest.mark.hub]
marionette = pytest.importorskip("marionette_driver", reason="no marionette_driver: install .[dev]")
ENTER, SHIFT = marionette.keys.Keys.ENTER, marionette.keys.Keys.SHIFT

OFF = """
    app.normandy.enabled app.shield.optoutstudies.enabled app.update.auto
    browser.newtabpage.enabled browser.region.update.enabled browser.search.update
    browser.safebrowsing.downloads.enabled browser.safebrowsing.malware.enabled
    browser.safebrowsing.phishing.enabled browser.safebrowsing.update.enabled
    datareporting.healthreport.uploadEnabled datareporting.policy.dataSubmissionEnabled
    datareporting.usage.uploadEnabled dom.push.connection.enabled extensions.blocklist.enabled
    extensions.getAddons.cache.enabled extensions.systemAddon.update.enabled
    extensions.update.enabled media.gmp-manager.updateEnabled
    network.captive-portal-service.enabled network.connectivity-service.enabled
    network.prefetch-next toolkit.telemetry.enabled toolkit.telemetry.unified
"""
# With no name resolved, whatever these miss cannot leave the machine either.
QUIET = dict.fromkeys(OFF.split(), False) | {"network.dns.disabled": True, "network.proxy.type": 0}


class Tab:
    """Real clicks and keys, each of which waits until the page has its answers."""

    def __init__(self, driver):
        self.driver = driver

    def until(self, condition):
        wait = marionette.Wait(self.driver, timeout=PATIENCE / 1000)
        return wait.until(lambda _: condition())

    def read(self, expression):
        return self.driver.execute_script(f"return {expression}")

    def text(self, selector):
        return self.read(f"document.querySelector('{selector}')?.textContent")

    def settle(self):
        self.until(lambda: self.read("document.querySelectorAll('[aria-busy=false]').length") == 2)

    def find(self, selector, text=""):
        self.settle()
        found = self.driver.find_elements("css selector", selector)
        return next(element for element in found if text in element.get_property("textContent"))

    def mouse(self):
        return self.driver.actions.sequence("pointer", "mouse", {"pointerType": "mouse"})

    def keys(self):
        return self.driver.actions.sequence("key", "keyboard")

    def click(self, selector, text=""):
        self.mouse().click(self.find(selector, text)).perform()

    def type(self, text):
        self.keys().send_keys(text).perform()

    def drag(self, *points):
        frame = self.find(".frame").rect
        start, end = (
            (
                round(frame["x"] + x / 512 * frame["width"]),
                round(frame["y"] + y / 512 * frame["height"]),
            )
            for x, y in points
        )
        self.mouse().pointer_move(*start).pointer_down().pointer_move(
            *end, duration=50
        ).pointer_up().perform()


@pytest.fixture
def tab(tmp_path):
    names = ("firefox-esr", "firefox")
    if not (program := next(filter(None, map(shutil.which, names)), None)):
        pytest.skip(f"no Firefox: none of {', '.join(names)} is on the PATH")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    prefs = QUIET | {"browser.download.folderList": 2, "browser.download.dir": str(tmp_path)}
    log = str(tmp_path / "firefox.log")
    driver = marionette.marionette.Marionette(
        bin=program, app="fxdesktop", port=port, headless=True, prefs=prefs, gecko_log=log
    )
    try:
        driver.start_session()
        driver.set_window_rect(width=1366, height=768)
        yield Tab(driver)
    finally:
        driver.cleanup()


def test_a_graph_is_corrected_accepted_and_saved_as_a_figure(tab, studio, root, caption, tmp_path):
    def saved():
        tab.until(lambda: tab.text("#saved") == "Saved")
        return json.loads(file.read_text())

    (file := root / "out" / "a.jpg.json").write_text(json.dumps(GRAPH | {"image_id": "a.jpg"}))
    tab.driver.navigate(studio.url)
    tab.click(".tag", "camera")
    tab.type(f"etelescope{ENTER}")
    assert labels(saved()) == ["man", "telescope", "tripod"]
    tab.until(lambda: "telescope" in tab.text("#sentence"))

    tab.keys().key_down(SHIFT).perform()
    tab.click(".node", "tripod")
    tab.keys().key_up(SHIFT).perform()
    tab.click("#editor input")
    tab.type(f"on{ENTER}")
    assert triplets(saved()) == ["man holding telescope", "telescope on tripod"]

    tab.click("button", "Draw a box")
    tab.drag((400, 110), (450, 200))
    tab.type(f"tower{ENTER}")
    box = saved()["boxes"][3]
    assert (box["label"], box["xyxy"]) == ("tower", pytest.approx([400, 110, 450, 200], abs=2))

    tab.click("button", "Accept")
    assert saved()["reviewed"]
    tab.type("n")
    tab.until(lambda: tab.text(".current") == "b.jpg" and "camera" in tab.text("#sentence"))

    tab.click("button", "PNG")
    figure = tmp_path / "b.jpg.png"
    tab.until(lambda: figure.exists() and b"IEND" in figure.read_bytes()[-12:])
    assert Image.open(figure).width > 1000
    assert not tab.text("#notices")
