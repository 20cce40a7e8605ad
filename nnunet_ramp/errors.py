"""Errors that a user can mend, and the phrases that their messages share."""

from collections.abc import Iterable
from difflib import get_close_matches


class RampError(Exception):
    """A fault in the user's input. The message says what was found, what was expected and what to do."""


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence that names the closest choice, or all of them when none is close."""
    choices = list(choices)
    close = get_close_matches(word, choices, n=1)
    return f"Did you mean '{close[0]}'?" if close else f"The choices are: {', '.join(choices)}."


def some_of(names: Iterable[object], limit: int = 8) -> str:
    """The first names and a count of the rest: 'a, b and 40 more'."""
    listed = [str(name) for name in names]
    shown = ", ".join(listed[:limit])
    return shown if len(listed) <= limit else f"{shown} and {len(listed) - limit} more"
