"""What keeps a running training from harm, and turns what a user can mend into a message."""

import errno
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch
from filelock import FileLock, Timeout

from nnunet_ramp.errors import RampError
from nnunet_ramp.storage.folders import TRAINING_LOCK


@contextmanager
def guarding(fold_folder: Path, first_rank: bool) -> Iterator[None]:
    """Hold the fold for this run. The system frees the lock when the process ends, however it ends."""
    try:
        with ExitStack() as held:
            if first_rank:
                held.enter_context(FileLock(fold_folder / TRAINING_LOCK, blocking=False))
            yield
    except Timeout:
        raise RampError(
            f"Another process is training or validating {fold_folder}. Wait for it, or stop it and resume."
        ) from None
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise RampError(
            f"The disk of {fold_folder} is full. Its checkpoints are whole: free some space, and resume."
        ) from None


@contextmanager
def without_traceback() -> Iterator[None]:
    """Under nnU-Net's command, a user's error is a message and exit status 2. A Python caller gets the exception."""
    try:
        yield
    except RampError as error:
        if Path(sys.argv[0]).stem != "nnUNetv2_train":
            raise
        print(f"Error: {error}", file=sys.stderr)
        raise SystemExit(2) from None


def check_weights_finite(network: torch.nn.Module) -> None:
    """Weights that have become NaN never recover, and the finished model would predict only background."""
    if not torch.stack([weights.isfinite().all() for weights in network.parameters()]).all():
        raise RampError(
            "The training has diverged: some weights are no longer finite. Go on from the last checkpoint with --c. "
            "If it happens again, configure a lower learning rate, such as muon.learning_rate=0.003."
        )
