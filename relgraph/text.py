"""Showing users' text, such as file names and labels."""

import re

# What XML forbids, and what a terminal obeys: control codes, and overrides of the direction.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def harmless(text: str) -> str:
    """The text with ``?`` for each control character, line ends and tabs included."""
    return _UNSAFE.sub("?", text)


def printable(text: str) -> str:
    """One harmless line, with single spaces."""
    return harmless(" ".join(text.split()))
