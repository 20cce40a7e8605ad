"""The adversarial losses: equations 5 and 6 of the RAMP paper, per sample, on the discriminator's logits."""

from torch import Tensor
from torch.nn.functional import softplus


def fooling_loss(fake: Tensor) -> Tensor:
    """-log g(prediction)."""
    return softplus(-fake.float()).flatten(1).mean(1)


def discriminator_loss(real: Tensor, fake: Tensor) -> Tensor:
    """-log g(target) - log(1 - g(prediction))."""
    return (softplus(-real.float()) + softplus(fake.float())).flatten(1).mean(1)
