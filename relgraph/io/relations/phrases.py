"""Triples from a caption whose noun phrases are marked up, as Flickr30k Entities' are.

The predicate is what stands between two phrases. The hard part is its subject: in "a man in a red
shirt is riding a bike", the man rides and the shirt does not.
"""

import re
from typing import NamedTuple

MARKED = re.compile(r"\[/EN#(\d+)/(\w+)[^\s\]]*([^\]]*)\]")
ACTORS, WORN = ("people", "animals"), ("clothing", "bodyparts")
LONGEST = 4  # words in a predicate


def word_set(text: str) -> frozenset[str]:
    return frozenset(text.split())


PREPOSITIONS = word_set(
    "about above across after against along alongside among around at atop behind below beneath "
    "beside between by down for from in inside into near next of off on onto out outside over past "
    "through to toward towards under underneath up with"
)
BE = word_set("is are was were be being 's")
IDLE = word_set("who that which there also all both just very together high fast he she it they")
NEW_CLAUSE = word_set("and , while whilst as where but then ; .")
ING = {"has": "with", "have": "with", "having": "with", "held": "held", "skis": "skiing"}
ING |= dict.fromkeys(("lie", "lies", "lay", "lays", "laying"), "lying")
ING |= dict.fromkeys(("sat", "seated"), "sitting")
SINGULAR = {"men": "man", "women": "woman", "children": "child", "people": "person"}
SINGULAR |= {"feet": "foot", "geese": "goose", "mice": "mouse", "teeth": "tooth", "knives": "knife"}
SINGULAR |= {f"{noun[:-1]}ves": noun for noun in word_set("calf leaf loaf scarf shelf wolf")}
SINGULAR |= {f"{noun}es": noun for noun in word_set("bus cactus mango potato tomato volcano")}
SINGULAR |= {f"{noun}s": noun for noun in word_set("beanie brownie collie cookie hoodie smoothie")}
SINGULAR |= {f"{job}men": f"{job}man" for job in word_set("fire fisher gentle police snow work")}
PLURAL_ONLY = word_set("glasses sunglasses goggles pants jeans shorts trunks clothes stairs skis")


class Phrase(NamedTuple):
    chain: str
    """The same number in every phrase, of any of a photo's captions, that means the same thing."""
    kind: str
    words: tuple[str, ...]

    @property
    def head(self) -> str:
        """Its last word, in the singular."""
        return singular(self.words[-1])


def singular(noun: str) -> str:
    if noun in PLURAL_ONLY or re.search("(ss|us|is)$", noun):
        return noun
    if re.search("(ss|sh|ch|x)es$", noun):
        return noun[:-2]
    return SINGULAR.get(noun) or re.sub("(?<=..)ies$", "y", noun).removesuffix("s") or noun


def parse(
    caption: str, literal: bool = False
) -> tuple[list[Phrase], list[tuple[Phrase, str, Phrase]]]:
    """Return a caption's phrases, and the (subject, predicate, object) triples between them.

    A ``literal`` predicate keeps the caption's own words: "rides" for "riding", "in" for "wearing".
    """
    phrases: list[Phrase] = []
    triples: list[tuple[Phrase, str, Phrase]] = []
    actors: list[Phrase] = []  # the subjects of the clause
    wearer, end = None, 0
    for match in MARKED.finditer(caption):
        phrase = Phrase(match[1], match[2].lower(), tuple(match[3].lower().split()))
        between, end = caption[end : match.start()].lower().split(), match.end()
        if phrase.kind == "notvisual" or not phrase.words:
            continue
        predicate = _predicate(between, phrase.kind)
        if not phrases:
            actors = [phrase]
        elif predicate:
            before, verb = phrases[-1], predicate.split()[0] not in PREPOSITIONS
            acts = verb or (phrase.kind == "scene" != before.kind)  # "throws a ball in a park"
            own_clause = BE.union(NEW_CLAUSE).intersection(between) and "who" not in between
            if before.kind in WORN and (not verb or predicate == "wearing") and wearer:
                subjects = [wearer]
            elif own_clause or _is_finite(between) or (acts and before.kind not in ACTORS):
                subjects = actors
            else:
                subjects = actors if before in actors else [before]
            if phrase.kind in WORN:
                subjects = subjects[-1:]
            said = " ".join(_last_clause(between)) if literal else predicate
            triples += [(subject, said, phrase) for subject in subjects]
        elif set(between) <= {"and", ","} and triples and triples[-1][2] == phrases[-1]:
            if phrase.kind in ACTORS and phrases[-1].kind not in ACTORS:
                actors = [phrase] if phrases[-1].kind not in WORN else [*actors, phrase]
            else:  # "in a shirt and a hat"
                triples.append((*triples[-1][:2], phrase))
        elif phrase.kind in ACTORS:
            actors = [*actors, phrase] if set(between) <= {"and", ","} else [phrase]
        wearer = phrase if phrase.kind in ACTORS else wearer
        phrases.append(phrase)
    return phrases, [triple for triple in triples if triple[0].chain != triple[2].chain]


def _is_finite(between: list[str]) -> bool:
    """Unlike "riding", the verb of "a man with a dog rides" belongs to the clause's subject."""
    first = between[0]
    return first not in PREPOSITIONS | IDLE and not first.endswith(("ing", "ed"))


def _last_clause(between: list[str]) -> list[str]:
    start = max((i + 1 for i, word in enumerate(between) if word in NEW_CLAUSE), default=0)
    words = [w for w in between[start:] if w not in BE | IDLE and not re.fullmatch("...+ly", w)]
    if "to" in words[:-1] and words[-1] not in PREPOSITIONS:  # "jumps to catch"
        words = words[len(words) - words[::-1].index("to") :]
    return words


def _predicate(between: list[str], kind: str) -> str | None:
    """The last clause of the words before a phrase of this ``kind``, with its verb in "-ing"."""
    words = _last_clause(between)
    if not 0 < len(words) <= LONGEST or not all(word.isalpha() for word in words):
        return None
    text = " ".join([participle(words[0]), *words[1:]])
    return "wearing" if kind == "clothing" and text in ("in", "with", "dressed in") else text


def participle(verb: str) -> str:
    if verb in ING or verb in PREPOSITIONS or re.search("...ed$|[aeiouy].*ing$", verb):
        return ING.get(verb, verb)
    stem = singular(verb) if verb != "flies" else "fly"
    if re.fullmatch("[^aeiou]*[aeiou][^aeiouwxy]", stem):  # "sit", "run"
        stem += stem[-1]
    return re.sub("(?<=[^e])e$", "", stem) + "ing"
