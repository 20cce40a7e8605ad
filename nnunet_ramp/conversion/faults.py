"""Faults are gathered, so that one run lists them all."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from nnunet_ramp.errors import RampError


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
def blaming(path: Path) -> Iterator[None]:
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
