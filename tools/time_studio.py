"""Time the studio in Chromium: the caption after an edit, and the first photo of a large folder.

python tools/time_studio.py PHOTOS
"""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import cycle, islice
from pathlib import Path

from playwright.sync_api import Page, sync_playwright

from relgraph.io.photos import find_photos

FOLDERS = (10, 20_000)
STARTS = 5
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
# A control to click first, and then keys. The last key makes the change.
STEPS = [
    ("edit", "#objects :nth-child(1)", [*"etelescope", "Enter"]),
    ("edit", "#objects :nth-child(2)", ["ArrowUp"]),
    ("edit", "#objects :nth-child(2)", ["l", "Enter", *"behind", "Enter"]),
    ("edit", "#relations :last-child", ["r"]),
    ("edit", "#objects :nth-child(3)", ["Delete"]),
    ("edit", "h1", ["Control+z"]),
    ("edit", "h1", ["a"]),
    ("edit, saying the whole graph", "[data-act=whole]", ["Control+z"]),
    ("next photo, with its caption", "[data-act=whole]", ["n"]),
]
WATCH = """() => {
  addEventListener("keydown", () => (window.pressed = performance.now()), true);
  new MutationObserver(() => (window.answered = performance.now())).observe(
    document.getElementById("sentence"), { attributeFilter: ["aria-busy"] });
}"""


@contextmanager
def studio(photos: Path) -> Iterator[str]:
    code = "import sys, captioning.cli; sys.exit(captioning.cli.main())"
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-c", code, "studio", str(photos), "--out", out, "--no-browser"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            try:
                yield next(iter(process.stdout or ())).strip()
            finally:
                process.terminate()


def settle(page: Page) -> None:
    for _ in range(2):  # one answer may lead to another question
        page.wait_for_selector("#sentence[aria-busy=false]", timeout=120_000)
        page.wait_for_selector(".diagram[aria-busy=false]")
        page.wait_for_timeout(200)


def edits(page: Page, photos: Path) -> Iterator[tuple[str, float]]:
    with studio(photos) as url:
        page.goto(url)
        settle(page)
        page.evaluate(WATCH)
        time.sleep(5)  # as a person would, while the text encoder loads
        for name, control, keys in (STEPS * len(find_photos([photos])))[:-1]:
            page.locator(control).first.click()
            for key in keys[:-1]:
                page.keyboard.press(key)
            settle(page)
            page.keyboard.press(keys[-1])
            time.sleep(1)  # watching the page would take time from the same cores
            settle(page)
            yield name, page.evaluate("answered - pressed") / 1000


def starts(page: Page, photos: Path) -> Iterator[tuple[str, float]]:
    with tempfile.TemporaryDirectory() as root:
        files = [Path(shutil.copy(file, root)) for file in find_photos([photos]).values()]
        for count in FOLDERS:
            Path(root, str(count)).mkdir()
            for number, file in enumerate(islice(cycle(files), count)):
                os.link(file, Path(root, str(count), f"{number:05d}{file.suffix}"))
        for count in FOLDERS * STARTS:
            page.goto("about:blank")
            start = time.perf_counter()
            with studio(Path(root, str(count))) as url:
                page.goto(url)
                for name, part in (("photo", ".frame"), ("caption", "#sentence:not(.none)")):
                    page.wait_for_selector(part, timeout=120_000)
                    yield (
                        f"from the command to the first {name} of {count:,}",
                        time.perf_counter() - start,
                    )


def main(photos: Path) -> None:
    times = defaultdict(list)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
        page = browser.new_page(viewport={"width": 1440, "height": 860})
        for name, seconds in (*edits(page, photos), *starts(page, photos)):
            times[name].append(seconds)
    for name, own in times.items():
        print(
            f"{name}: median {statistics.median(own):.2f} s, most {max(own):.2f} s, of {len(own)}"
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
