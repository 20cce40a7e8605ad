"""Errors that a user can mend, and the phrases that their messages share."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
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


class Faults(list[str]):
    @contextmanager
    def gathering(self) -> Iterator[None]:
        """Note the block's error, and go on after it."""
        try:
            yield
        except RampError as error:
            self.append(str(error))

    def raise_any(self, closing: str = "Nothing was written.") -> None:
        if faults := list(dict.fromkeys(self)):
            listing = "\n".join("- " + fault.replace("\n", "\n  ") for fault in faults)
            raise RampError(f"Found {len(faults)} fault{'s' * (len(faults) > 1)}:\n{listing}\n{closing}")


@contextmanager
def blaming(path: object) -> Iterator[None]:
    """Name `path` in whatever goes wrong while it is read. The libraries raise all kinds of errors on broken files."""
    try:
        yield
    except RampError as error:
        if str(error).startswith(str(path)):
            raise
        raise RampError(f"{path} {error}") from None
    except MemoryError:
        raise RampError(f"{path} does not fit into the free memory. Pass --workers 1, or crop it.") from None
    except Exception as error:
        reason = (str(error).strip().splitlines() or [type(error).__name__])[-1][:200]
        raise RampError(f"{path} cannot be read, and may be truncated ({reason}). Copy or export it again.") from error
