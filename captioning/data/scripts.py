"""Brings text in any script to a form that the English tokenizer splits well."""

import re
import unicodedata
from collections.abc import Sequence

_CODES = range(0x80, 0x1F000)
_ALL_MARKS = "".join(c for c in map(chr, _CODES) if unicodedata.category(c)[0] == "M")
_MARKS = "".join(c for c in _ALL_MARKS if c <= "\uffff")  # `re` looks the rest up one by one
_ZWNJ, _ZWJ, _GERESH, _GERSHAYIM, _MIDDLE_DOT = _JOINERS = "\u200c\u200d\u05f3\u05f4\u00b7"
_LETTERS = rf"\w{_MARKS}\U00010000-\U0001efff"  # without marks, Hindi and Thai fall apart
WORD_CHARACTER = f"[{_LETTERS}{_JOINERS}]"

_UNSPACED = (
    "["
    "\u0e00-\u109f\u1780-\u17ff"  # Thai, Lao, Tibetan, Burmese, Khmer
    "\u1950-\u19df\u1a20-\u1aaf\u1b00-\u1b7f\ua980-\ua9ff\uaa60-\uaadf"  # Tai, Balinese, Javanese
    "\u3040-\u312f\u31a0-\u31ff\ua000-\ua48f"  # kana, Bopomofo, Yi
    "\u2e80-\u2fdf\u3005-\u3007\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"  # Han
    "]"
)
_CLUSTER = re.compile(f"{_UNSPACED}[{_MARKS}\u0e33\u0eb3]*")  # the vowel "am" counts as a mark
# Normalising takes quadratic time over a pile of marks, and no script stacks more than 30.
_PILE = re.compile(f"(?=[^\\w\\s]{{31}})([{_ALL_MARKS}]{{30}})[{_ALL_MARKS}]+")
_HEBREW, _CYRILLIC = "[\u05d0-\u05ea]", "[\u0400-\u04ff]"
_WITHIN_WORDS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (f"(?<={_CYRILLIC})'(?={_CYRILLIC})", "\u02bc"),
        (f"(?<={_HEBREW})'(?={_HEBREW})", _GERESH),
        (f'(?<={_HEBREW})"(?={_HEBREW})', _GERSHAYIM),
        (f"(?<![lL]){_MIDDLE_DOT}|{_MIDDLE_DOT}(?![lL])", " "),  # a letter only in Catalan
        (f"[{_JOINERS}](?<![{_LETTERS}].)|[{_ZWNJ}{_GERSHAYIM}](?![{_LETTERS}])", ""),
        (f"(?<={_UNSPACED})[{_JOINERS}]|[{_ZWNJ}{_GERSHAYIM}](?={_UNSPACED})", ""),
    )
]
_TURKISH = re.compile("[\u0130\u0131\u011e\u011f]")  # dotted I, dotless i, soft g


def _plain_forms() -> dict[int, str]:
    forms = {}
    for c in map(chr, _CODES):
        kind = unicodedata.category(c)
        if kind == "Cf" or "\ufe00" <= c <= "\ufe0f":  # direction marks, variation selectors
            forms[c] = ""
        elif kind[0] == "P":
            forms[c] = " "
        elif "\ufb50" <= c <= "\uffef":  # Arabic's shaped letters; wide and narrow forms
            forms[c] = unicodedata.normalize("NFKC", c)
    for c in _JOINERS + "\u0f0b§¶†‡•‰\u2032\u2033":  # Tibetan's syllable dot; signs, as % is
        del forms[c]
    forms |= dict.fromkeys("\u0640\u055b\u055c\u055e", "")  # Arabic stretching, Armenian tones
    forms |= dict.fromkeys("\u2010\u2011\u05be", "-") | dict.fromkeys("\u2018\u2019", "'")
    forms |= dict.fromkeys("\u201c\u201d", '"') | dict.fromkeys("\u066a\uff05", "%")
    forms |= {"\u200b": " ", "\u066b": ".", "\u066c": ",", "…": ".", "£": "#", "€": "$"}
    return str.maketrans(forms)


_PLAIN = _plain_forms()


def prepare(text: str) -> str:
    """NFC, without other scripts' punctuation, and with spaces where a script writes none."""
    if text.isascii():
        return text
    text = unicodedata.normalize("NFC", _PILE.sub(r"\1", text.translate(_PLAIN)))
    for pattern, replacement in _WITHIN_WORDS:
        text = pattern.sub(replacement, text)
    if _TURKISH.search(text) and not _is_english(text):
        text = text.replace("I", "\u0131")
    return _CLUSTER.sub(r" \g<0> ", text.replace("\u0130", "i"))


def _is_english(text: str) -> bool:
    """A Turkish name in an English caption must not turn "Indian" into a Turkish word."""
    return not {"a", "and", "in", "is", "of", "the", "with"}.isdisjoint(text.lower().split())


def join(words: Sequence[str]) -> str:
    """Put spaces between words, except in scripts that write none."""
    tight = [bool(_CLUSTER.match(word)) for word in words]
    mostly = 2 * sum(tight) >= len(words)  # then digits and Latin words go without spaces too
    text = list(words[:1])
    for word, before, own in zip(words[1:], tight, tight[1:], strict=False):
        text.append(word if (before and own) or (mostly and (before or own)) else f" {word}")
    return "".join(text)
