"""A tokenizer that gives the words of the Penn Treebank tokenizer as pycocoevalcap runs it.

English follows that tokenizer; ``scripts`` adapts other languages to it.
"""

import re
from collections.abc import Iterable

from captioning.data import scripts

NAME = "ptb"

_CHAR = scripts.WORD_CHARACTER
_LETTER = r"[^\W\d_]"
_CLITIC = rf"(?:n't|'(?:s|d|m|re|ve|ll))(?!{_CHAR})"
_PART = rf"(?:[dol]'(?={_LETTER}{{2}}))?(?:(?!{_CLITIC}){_CHAR})+"
_ABBREVIATIONS = (
    "mr mrs ms dr prof st jr sr mt ft ave blvd rd etc vs inc co corp ltd bros dept "
    "jan feb aug sept oct nov dec"
)
_TOKEN = re.compile(
    "|".join(
        [
            rf"{_CLITIC}|'n'|'[2-9]0s|'em\b|\bma'am\b|\by'(?={_LETTER})",
            r"-[lr][rsc]b-|</?[a-z]+>|https?://\S*\w",
            # An address has its standard's bounds, or a row of dots would take quadratic time.
            r"[\w.]{1,64}+@\S{0,255}\w|[@#][a-z]\w*",
            r"(?-i:[A-Z]+(?:&[A-Z]+)+)",  # A&M
            rf"(?:[a-z]\.){{2,}}(?!{_CHAR})",  # u.s.
            rf"(?:{'|'.join(_ABBREVIATIONS.split())})\.(?!{_LETTER})|no\.(?=\s?\d)",
            # An initial keeps its full stop, unless a sentence seems to start after it.
            r"[a-z]\.(?!\S)(?!\s+(?-i:A|An|The|Then|There|This|It|He|She|They)\b)",
            rf"{_LETTER}{_CHAR}*(?:[.!?]{_LETTER}{_CHAR}*)+",  # example.com
            rf"\d*(?:[.,:]\d+)+(?:-{_PART})*",  # 1,000 and 3:30
            rf"{_PART}(?:[-/]{_PART})*",
            r"[?!]+|\S",
        ]
    ),
    re.IGNORECASE,
)
_BRACKETS = {"(": "-lrb-", ")": "-rrb-", "[": "-lsb-", "]": "-rsb-", "{": "-lcb-", "}": "-rcb-"}
_FUSED = {"cannot", "gonna", "wanna", "gotta", "lemme", "gimme"}  # each splits after three letters
_DROPPED = set("'\"`.?!,:-;")


def tokenize(caption: str) -> list[str]:
    """Lower-case words, without punctuation: ``"The dog's ball."`` gives ``the dog 's ball``."""
    words = []
    for token in _TOKEN.findall(scripts.prepare(caption)):
        word = token.lower()
        if word in _FUSED:
            words += [word[:3], word[3:]]
        elif word not in _DROPPED:
            words.append(_BRACKETS.get(word, word))
    return words


def detokenize(words: Iterable[str]) -> str:
    """Join words as people write them: ``dog 's`` gives ``dog's``."""
    text = re.sub(rf" (?={_CLITIC})", "", scripts.join(list(words)))
    for bracket, word in _BRACKETS.items():
        text = re.sub(f"{word} ?" if word[1] == "l" else f" ?{word}", bracket, text)
    return text
