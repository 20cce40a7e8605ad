"""What a structure's name says about its side of the body."""

import re
from typing import Literal

Side = Literal["left", "right"]

# English and Latin, and the short forms of radiotherapy.
_SIDES: dict[str, Side] = {
    **dict.fromkeys(("left", "l", "lt", "sin", "sinister", "sinistra"), "left"),
    **dict.fromkeys(("right", "r", "rt", "dex", "dexter", "dextra"), "right"),
}
_CHAMBERS = {"lv": "left ventricle", "rv": "right ventricle", "la": "left atrium", "ra": "right atrium"}
_FILLERS = {"both", "bilateral", "whole", "total", "of", "the"}


def named_for_a_side(name: str) -> bool:
    return any(word in _SIDES for word in words_of(name))


def side_of(name: str) -> Side | None:
    """'left' for `Femur_Lt`, `leftLung` or `LV`. None for `L3`, and for a name with both sides."""
    sides = {_SIDES[word] for word in words_of(name) if word in _SIDES}
    return sides.pop() if len(sides) == 1 else None


def anatomy_of(name: str) -> tuple[str, ...]:
    """What is left of a name without its side, its plural and its word order: equal for `lungs` and `Lung_L`."""
    words = (word for word in words_of(name) if word not in _SIDES and word not in _FILLERS)
    return tuple(sorted(re.sub(r"(?<=\w\w)(ies|eys?|y|ae|a|um|us|i|ses|es|e|s)$", "", word) for word in words))


def may_be_the_same(first: str, second: str) -> bool:
    """Whether two names may mean one structure, or a pair and one side of it."""
    return anatomy_of(first) == anatomy_of(second) and {side_of(first), side_of(second)} != {"left", "right"}


def words_of(name: str) -> list[str]:
    # The L in "L3" numbers a lumbar vertebra.
    name = re.sub(r"(?i)(?<![a-z])l(?=\d)", " lumbar", name)
    words: list[str] = []
    for word in re.findall(r"[A-Z]?[^\W\d_A-Z]+|[A-Z]+(?![a-z])|\d+", name):
        word = _CHAMBERS.get(word.lower(), word.lower())
        words += [word] if word == "cleft" else re.sub("^(left|right)|(left|right)$", r" \g<0> ", word).split()
    return words
