import runpy
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_names_arguments_flags_and_config_keys_are_the_pinned_ones():
    pinned = set((ROOT / "tests/fixtures/public.txt").read_text("utf-8").splitlines())
    found = set(runpy.run_path(str(ROOT / "tools/list_public.py"))["public"]())
    assert not sorted(pinned - found), "users rely on these"
    assert not sorted(found - pinned), "to promise these for good, see tools/list_public.py"
