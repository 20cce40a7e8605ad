"""Joining the other processes that `torchrun` has started, on this machine and on others."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import distributed

from nnunet_ramp.errors import RampError

_Result = TypeVar("_Result")
_PATIENCE = timedelta(days=7)  # Preprocessing may outlast any timeout that suits a step.


@dataclass(frozen=True)
class Ranks:
    count: int = 1
    waiting_room: Any = None

    def first_only(self, work: Callable[[], _Result]) -> _Result:
        """The first process does the work while the others wait. All get its result, or its message."""
        if self.waiting_room is None:
            return work()
        outcome: list[Any] = [None]
        if distributed.get_rank() == 0:
            try:
                outcome = [work()]
            except RampError as error:
                outcome = [RampError(str(error))]
        distributed.broadcast_object_list(outcome, 0, self.waiting_room)
        if isinstance(outcome[0], RampError):
            raise outcome[0]
        return outcome[0]


@contextmanager
def joined(device: torch.device) -> Iterator[Ranks]:
    """Outside `torchrun`, a single process."""
    if "LOCAL_RANK" not in os.environ or int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield Ranks()
        return
    if device.type == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield Ranks(distributed.get_world_size(), distributed.new_group(backend="gloo", timeout=_PATIENCE))
    finally:
        distributed.destroy_process_group()
