"""Small text files, in the encodings that editors and spreadsheets save."""

from pathlib import Path

from charset_normalizer import from_bytes

from nnunet_ramp.errors import RampError

MAX_BYTES = 50_000_000


def check_small(path: Path) -> None:
    if not path.is_file():
        raise RampError(f"There is no file {path}. Check the path.")
    if path.stat().st_size > MAX_BYTES:
        raise RampError(f"{path} is larger than the limit of {MAX_BYTES // 10**6} MB. Check that it is the right file.")


def read_text(path: Path) -> str:
    check_small(path)
    text = from_bytes(path.read_bytes(), threshold=1, cp_isolation=["utf_8", "utf_16", "cp1252"]).best()
    if text is None:
        raise RampError(f"{path} is not text. Save it as UTF-8.")
    return str(text)
