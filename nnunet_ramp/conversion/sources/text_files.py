"""Small text files, in the encodings that editors and spreadsheets save."""

from pathlib import Path

from bs4.dammit import UnicodeDammit

from nnunet_ramp.errors import RampError

MAX_BYTES = 50_000_000


def check_small(path: Path) -> None:
    if not path.is_file():
        raise RampError(f"There is no file {path}. Check the path.")
    if path.stat().st_size > MAX_BYTES:
        raise RampError(f"{path} is larger than the limit of {MAX_BYTES // 10**6} MB. Check that it is the right file.")


def read_text(path: Path) -> str:
    check_small(path)
    return UnicodeDammit(path.read_bytes(), user_encodings=["utf-8", "windows-1252"]).unicode_markup or ""
