"""Small data sets that need no download: Python's reference manual, and two from a grammar."""

import itertools
import random
import re
from typing import TypeVar

# English singular and plural; German singular, its accusative, its plural, and its gender.
_BEINGS = [
    ("dog", "dogs", "hund", "hund", "hunde", "m"),
    ("man", "men", "mann", "mann", "männer", "m"),
    ("boy", "boys", "junge", "jungen", "jungen", "m"),
    ("bird", "birds", "vogel", "vogel", "vögel", "m"),
    ("bear", "bears", "bär", "bären", "bären", "m"),
    ("cat", "cats", "katze", "katze", "katzen", "f"),
    ("woman", "women", "frau", "frau", "frauen", "f"),
    ("mouse", "mice", "maus", "maus", "mäuse", "f"),
    ("cow", "cows", "kuh", "kuh", "kühe", "f"),
    ("child", "children", "kind", "kind", "kinder", "n"),
    ("girl", "girls", "mädchen", "mädchen", "mädchen", "n"),
    ("horse", "horses", "pferd", "pferd", "pferde", "n"),
]
_ADJECTIVES = [("small", "klein"), ("big", "groß"), ("young", "jung"), ("happy", "glücklich")]
# English and German, each in the singular and the plural.
_INTRANSITIVE = [
    ("runs", "run", "läuft", "laufen"),
    ("sleeps", "sleep", "schläft", "schlafen"),
    ("plays", "play", "spielt", "spielen"),
    ("jumps", "jump", "springt", "springen"),
    ("waits", "wait", "wartet", "warten"),
    ("swims", "swim", "schwimmt", "schwimmen"),
]
_TRANSITIVE = [
    ("sees", "see", "sieht", "sehen"),
    ("hears", "hear", "hört", "hören"),
    ("finds", "find", "findet", "finden"),
    ("loves", "love", "liebt", "lieben"),
]
_PLACES = [
    ("in the park", "im park"),
    ("in the garden", "im garten"),
    ("on the beach", "am strand"),
    ("by the river", "am fluss"),
]
# The German article and the adjective's ending, by English article and gender. "M" is the
# masculine accusative, the only form in which an object differs from a subject; "p" is plural.
_DECLENSION = {
    "a": {"m": ("ein", "er"), "M": ("einen", "en"), "f": ("eine", "e"), "n": ("ein", "es")},
    "the": {"m": ("der", "e"), "M": ("den", "en"), "f": ("die", "e"), "n": ("das", "e")}
    | {"p": ("die", "en")},
    "two": {"p": ("zwei", "e")},
}

_OPENINGS = ["", "i think ", "honestly , ", "we all agreed that ", "to be fair , "]
_THINGS = "film book meal hotel concert service room story coffee trip game show"
_DEGREES = ["", "really ", "very ", "quite "]
_OPINIONS = {
    "positive": "good great wonderful excellent lovely enjoyable",
    "negative": "bad awful terrible boring dreadful disappointing",
    "neutral": "average ordinary typical normal",
}

T = TypeVar("T")
Table = list[tuple[str, str]]


def python_docs() -> str:
    """The language reference that ships with Python, with each paragraph only once."""
    from pydoc_data.topics import topics

    paragraphs: dict[str, str] = {}
    for name in sorted(topics):
        for paragraph in re.split(r"\n\s*\n", topics[name].strip("\n")):
            paragraphs.setdefault(" ".join(paragraph.split()), paragraph)
    return "\n\n".join(paragraphs.values()) + "\n"


def toy_translation() -> dict[str, Table]:
    """4,000 distinct English sentences and their German, as train, valid and test."""
    draw, pairs = random.Random(0), dict[str, str]()
    while len(pairs) < 4000:
        english, german, plural = _noun_phrase(draw, accusative=False)
        transitive = draw.random() < 0.4
        verb = _pick(draw, _TRANSITIVE if transitive else _INTRANSITIVE)
        words = [(english, german), (verb[plural], verb[2 + plural])]
        if transitive:
            words.append(_noun_phrase(draw, accusative=True)[:2])
        elif draw.random() < 0.5:
            words.append(_pick(draw, _PLACES))
        source, target = (" ".join([*side, "."]) for side in zip(*words, strict=True))
        pairs[source] = target
    return _divide(list(pairs.items()), draw)


def toy_classification() -> dict[str, Table]:
    """2,400 distinct opinions that are positive, negative or neutral. "not" reverses one."""
    draw, rows = random.Random(0), []
    opposite = {"positive": "negative", "negative": "positive"}
    for opening, thing, label in itertools.product(_OPENINGS, _THINGS.split(), _OPINIONS):
        for word in _OPINIONS[label].split():
            start = f"{opening}the {thing} was"
            rows += [(f"{start} {degree}{word} .", label) for degree in _DEGREES]
            if label in opposite:
                rows.append((f"{start} not {word} .", opposite[label]))
    return _divide(sorted(rows, key=lambda _: draw.random())[:2400], draw)


def _noun_phrase(draw: random.Random, accusative: bool) -> tuple[str, str, bool]:
    one, many, nominative, as_object, plural, gender = _pick(draw, _BEINGS)
    article = _pick(draw, ["a", "a", "the", "the", "two"])
    is_plural = article == "two" or (article == "the" and draw.random() < 0.3)
    form = "p" if is_plural else "M" if accusative and gender == "m" else gender
    german_article, ending = _DECLENSION[article][form]
    english, german = [article], [german_article]
    if draw.random() < 0.4:
        adjective, stem = _pick(draw, _ADJECTIVES)
        english.append(adjective)
        german.append(stem + ending)
    english.append(many if is_plural else one)
    german.append(plural if is_plural else as_object if accusative else nominative)
    return " ".join(english), " ".join(german), is_plural


def _pick(draw: random.Random, choices: list[T]) -> T:
    return choices[int(draw.random() * len(choices))]  # Only random() is stable across releases.


def _divide(rows: Table, draw: random.Random) -> dict[str, Table]:
    rows = sorted(rows, key=lambda _: draw.random())
    return {"train": rows[400:], "valid": rows[:200], "test": rows[200:400]}
