"""How long a dataset is trained for."""

import math

NNUNET_STEPS = 250_000
_FEWEST_STEPS = 2_500
_PASSES = 1_000


def chosen_length(batches_per_pass: float, steps_per_epoch: int) -> tuple[int, str]:
    """The epochs in which the network sees each training voxel about a thousand times, and the reason in words."""
    wanted = _PASSES * batches_per_pass
    reason = f"the training cases fill {batches_per_pass:,.1f} batches"
    if wanted >= NNUNET_STEPS:
        reason += ", and a dataset that large keeps nnU-Net's length"
    elif wanted <= _FEWEST_STEPS:
        reason += f", and no run is shorter than {_FEWEST_STEPS:,} steps"
    else:
        reason += f", and each is seen about {_PASSES:,} times"
    return math.ceil(min(max(wanted, _FEWEST_STEPS), NNUNET_STEPS) / steps_per_epoch), reason


def continued_length(epochs: int) -> int:
    """The epochs of a run that starts from an earlier model, given those of a fresh one."""
    return math.ceil(epochs / 3)
