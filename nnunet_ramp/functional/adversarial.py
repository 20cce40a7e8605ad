"""The adversarial losses: equations 5 and 6 of the RAMP paper, on the discriminator's logits."""

from torch import Tensor
from torch.nn.functional import softplus


def fooling_loss(fake: Tensor, usable: Tensor) -> Tensor:
    """-log g(prediction), averaged over the samples in `usable`; 0 if there are none."""
    return _mean(softplus(-fake.float()), usable)


def discriminator_loss(real: Tensor, fake: Tensor, usable: Tensor) -> Tensor:
    """-log g(target) - log(1 - g(prediction)), averaged over the samples in `usable`; 0 if there are none."""
    return _mean(softplus(-real.float()) + softplus(fake.float()), usable)


def _mean(values: Tensor, usable: Tensor) -> Tensor:
    return (values.flatten(1).mean(1) * usable).sum() / usable.sum().clamp_min(1)
