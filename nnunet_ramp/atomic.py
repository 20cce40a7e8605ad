"""Files and folders that are either whole or not there."""

import json
import os
import shutil
import signal
import sys
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from nnunet_ramp.errors import RampError


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path beside `path`, with the same ending, that takes its place once the block has succeeded."""
    scratch = path.with_name(f".unfinished-{uuid.uuid4().hex[:8]}-{path.name}")
    with unwinding_on_sigterm():
        try:
            yield scratch
            with scratch.open("rb+") as file:
                os.fsync(file.fileno())
            scratch.replace(path)
        finally:
            scratch.unlink(missing_ok=True)


@contextmanager
def scratch_folder(target: Path) -> Iterator[Path]:
    """Yield an empty, hidden folder beside `target` for long work. What is not moved out of it is removed afterwards.

    Only one process at a time gets it, and that one clears away what a killed predecessor left.
    """
    hidden = target.absolute().with_name(f".unfinished-{target.name}")
    hidden.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(hidden / "lock").acquire(blocking=False)
    except Timeout:
        raise RampError(f"Another command is writing {target}. Wait for it to end, or stop it.") from None
    with unwinding_on_sigterm():
        try:
            with lock:
                for left in filter(Path.is_dir, hidden.iterdir()):
                    shutil.rmtree(left)
                (hidden / "new").mkdir()
                try:
                    yield hidden / "new"
                finally:  # The slow part, while no other process can start here.
                    shutil.rmtree(hidden / "new", ignore_errors=True)
        finally:
            shutil.rmtree(hidden, ignore_errors=True)


@contextmanager
def replacing_folder(folder: Path) -> Iterator[Path]:
    """Yield an empty scratch folder that takes the place of `folder` once the block has succeeded."""
    with scratch_folder(folder) as scratch:
        yield scratch
        if folder.exists():
            folder.rename(scratch.with_name("old"))
        scratch.rename(folder)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8", errors="replace")


def write_json(path: Path, content: Any) -> None:
    """Keys keep their order, which carries meaning in nnU-Net's region labels."""
    write_text(path, json.dumps(content, indent=2) + "\n")


@contextmanager
def unwinding_on_sigterm() -> Iterator[None]:
    """A scheduler's SIGTERM then tidies up, as Ctrl-C does. A handler of the caller's own stays."""
    ours = threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    if ours:
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        if ours:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
