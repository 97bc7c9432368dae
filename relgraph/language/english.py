"""English words: the lists that stand in for a tagger, inflection and articles."""

import re
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import lru_cache
from itertools import pairwise

from pluralizer import Pluralizer

Words = tuple[str, ...]


def word_set(text: str) -> frozenset[str]:
    return frozenset(text.split())


PREPOSITIONS = word_set(
    "about above across after against along alongside among around at atop behind below beneath "
    "beside between by down for from in inside into near next of off on onto out outside over past "
    "through to toward towards under underneath up with"
)
BE = word_set("is are was were be being 's")
NEW_CLAUSE = word_set("and , while whilst as where but then ; .")
ONE = word_set("a an one another this each")
NUMBERS = ("two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
ARTICLES = word_set("a an the his her its their some another this these those each")
DETERMINERS = ARTICLES | ONE | {*NUMBERS, "several", "many"}
LINKING = PREPOSITIONS | BE | NEW_CLAUSE
LINKING |= word_set(
    "who that which there it they he she them him or has have had with without during together "
    "away all both also not n't can does do other's full close ready than like upon within"
)
FUNCTION_WORDS = DETERMINERS | LINKING
COLOURS = word_set(
    "black white gray grey brown tan red orange yellow green blue purple pink silver gold"
)
UNCOUNTED = word_set(
    "water grass snow ice sand dirt mud gravel hay smoke fog sky ground hair food meat bread rice "
    "broccoli lettuce cheese pasta soup fruit luggage graffiti clothing honey money ramen butter"
)
PLURAL_ONLY = word_set("glasses sunglasses goggles pants jeans shorts trunks clothes stairs skis")
_UNINFLECTED = (
    FUNCTION_WORDS | UNCOUNTED | PLURAL_ONLY | word_set("we us our species ferris oasis axis")
)
_PAST_PARTICIPLES = word_set(
    "bent blown built caught drawn driven eaten held hidden hung lit made ridden seen shown stuck "
    "taken thrown worn"
)
_PARTICIPLES = dict.fromkeys(("has", "have", "having"), "with")  # as a predicate says it
_PARTICIPLES |= dict.fromkeys(("lay", "lays", "laying"), "lying")
_PARTICIPLES |= dict.fromkeys(("sat", "seated"), "sitting")
_TAKES_A = re.compile("uni(?!nt|mp|d)|us[beu]|ut[ei]|uri|uk|eu|ewe|one$|one-|once")
_TAKES_AN = re.compile("hour|hon[eo][sr]|heir")

_PLURAL_IN_S = word_set(  # these two lists mend what the library's rules get wrong
    "abdomen beanie birdie bowtie brioche caiman crevasse doberman fuse german gnu golf guru "
    "hoodie lumen magpie mousse moustache mustache niche omen ottoman prairie quiche sari selfie "
    "shaman specimen stamen talisman tutu wheelie"
)
_PLURAL_IN_ES = word_set(
    "amaryllis cactus cannabis clematis cosmos epidermis ibis lens mango mantis metropolis "
    "pancreas pelvis rhinoceros thermos trellis virus"
)
_NOUNS = Pluralizer()
for _noun in _PLURAL_IN_S | _PLURAL_IN_ES:
    _NOUNS.add_irregular_rule(_noun, _noun + ("es" if _noun in _PLURAL_IN_ES else "s"))
_NOUNS.add_irregular_rule("daisy", "daisies")


@lru_cache(maxsize=2**16)
def singular(noun: str) -> str:
    return noun if noun in _UNINFLECTED else _NOUNS.singular(noun) or noun


def singular_name(name: str) -> str:
    """Put the last word of a name in the singular."""
    rest, space, last = name.rpartition(" ")
    return rest + space + singular(last)


def is_plural(noun: str) -> bool:
    return singular(noun) != noun or noun in ("scissors", "pliers")


def takes_plural_verb(noun: str) -> bool:
    return is_plural(noun) or noun in PLURAL_ONLY


def countable(noun: str) -> bool:
    return noun.isascii() and not (noun in UNCOUNTED or takes_plural_verb(noun))


def plural(name: Words) -> Words:
    """Put the last word of a name in the plural, if it has one."""
    return (*name[:-1], _NOUNS.plural(name[-1])) if countable(name[-1]) else name


def is_participle(word: str) -> bool:
    return word in _PAST_PARTICIPLES or bool(re.search("...ed$|[aeiouy].*ing$", word))


@lru_cache(maxsize=2**16)
def participle(verb: str) -> str:
    """Give a verb its "-ing" form. Prepositions and past participles stay as they are."""
    if verb in PREPOSITIONS or is_participle(verb) or verb in _PARTICIPLES:
        return _PARTICIPLES.get(verb, verb)
    stem = verb[:-1] if verb.endswith("ves") else verb  # a verb's "-s" is else spelt as a plural's
    stem = _NOUNS.singular(stem) if stem.endswith("s") else stem
    if re.fullmatch("(.?qu|[^aeiou]*)[aeiou][^aeiouwxy]|begin|.+trol", stem):  # "sit", "squat"
        stem += stem[-1]
    return re.sub("(?<=[^eoy])e$", "", re.sub("ie$", "y", stem)) + "ing"


Inflect = Callable[[str], str]
INFLECTION = ContextVar[tuple[Inflect, Inflect]]("inflection", default=(singular, participle))
"""What names annotated objects and predicates. A resumed run sets the pair that it began with."""


def says(words: Sequence[str], *phrases: Words) -> bool:
    """Whether ``words`` have every phrase, in the singular or the plural."""
    text = f" {' '.join(map(singular, words))} "
    return all(f" {' '.join(map(singular, phrase))} " in text for phrase in phrases)


def with_right_articles(words: Sequence[str]) -> list[str]:
    """Choose between "a" and "an" by the next word, unless that may be spelt out, as "suv" is."""
    result = list(words)
    for place, (word, after) in enumerate(pairwise(words)):
        if word in ("a", "an") and after not in LINKING and re.match("[a-z]{3}|ox$", after):
            vowel = (after[0] in "aeiou" and not _TAKES_A.match(after)) or _TAKES_AN.match(after)
            if vowel or len(after) > 3 or (after[1] in "aeiouy" and after != "suv"):
                result[place] = "an" if vowel else "a"
    return result


def plain_name(name: str) -> str:
    """Lower the case and tidy the spaces, which never tell classes or predicates apart."""
    if not isinstance(name, str) or not name.strip():
        raise ValueError(f"{name!r} is not a name for a class or predicate")
    return " ".join(name.lower().split())
