"""The adversarial term of the RAMP paper."""

import torch
from torch import Tensor

from nnunet_ramp.functional.adversarial import discriminator_loss, fooling_loss
from nnunet_ramp.functional.target import Target, structure_probabilities
from nnunet_ramp.ingredients.context import Hardware, Moment
from nnunet_ramp.ingredients.learner import Learner
from nnunet_ramp.recipe.settings import Adversarial


class AdversarialTerm:
    """Looks only at samples whose target is complete: against any other, a right prediction would seem fake."""

    def __init__(self, settings: Adversarial, discriminator: Learner, hardware: Hardware) -> None:
        self.discriminator = discriminator
        self._settings = settings
        self._hardware = hardware

    def loss(self, logits: Tensor, target: Target, moment: Moment) -> Tensor:
        """The student's loss. Its gradient passes through the discriminator and leaves none there."""
        self.discriminator.network.requires_grad_(False)
        verdict = self._judge(structure_probabilities(logits, target.regions), target)
        self.discriminator.network.requires_grad_(True)
        loss = fooling_loss(verdict, _complete(target))
        moment.measurements["adversarial"] = loss.detach()
        return self._settings.weight * loss

    def learn(self, logits: Tensor, target: Target, moment: Moment) -> None:
        """The discriminator's turn."""
        real = self._judge(target.probabilities, target)
        fake = self._judge(structure_probabilities(logits.detach(), target.regions), target)
        loss = discriminator_loss(real, fake, _complete(target))
        self.discriminator.learn(loss)
        moment.measurements["discriminator"] = loss.detach()

    def _judge(self, probabilities: Tensor, target: Target) -> Tensor:
        with self._hardware.autocast():
            return self.discriminator.forward(
                probabilities if target.counted is None else probabilities * target.counted
            )


def _complete(target: Target) -> Tensor:
    return torch.all(target.known.flatten(1), dim=1)
