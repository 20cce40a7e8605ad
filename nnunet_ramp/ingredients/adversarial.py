"""The adversarial term of the RAMP paper."""

import torch
from torch import Tensor

from nnunet_ramp.functional.adversarial import discriminator_loss, fooling_loss
from nnunet_ramp.functional.target import Target, structure_probabilities
from nnunet_ramp.ingredients.context import Hardware, Moment, batch_mean
from nnunet_ramp.ingredients.learner import Learner
from nnunet_ramp.recipe.settings import Adversarial


class AdversarialTerm:
    """Looks only at samples whose target is complete: against any other, a right prediction would seem fake."""

    def __init__(self, settings: Adversarial, discriminator: Learner, hardware: Hardware) -> None:
        self.discriminator = discriminator
        self._settings = settings
        self._hardware = hardware
        self._compiled_fooling_loss = hardware.compile(self._fooling_loss)
        self._compiled_discriminator_loss = hardware.compile(self._discriminator_loss)

    def loss(self, logits: Tensor, target: Target, moment: Moment) -> Tensor:
        """The student's loss. Its gradient passes through the discriminator and leaves none there."""
        self.discriminator.network.requires_grad_(False)
        loss = self._compiled_fooling_loss(logits, target)
        self.discriminator.network.requires_grad_(True)
        moment.measurements["adversarial"] = loss.detach()
        return self._settings.weight * loss

    def learn(self, logits: Tensor, target: Target, moment: Moment) -> None:
        """The discriminator's turn."""
        loss = self._compiled_discriminator_loss(logits.detach(), target)
        self.discriminator.learn(loss)
        moment.measurements["discriminator"] = loss.detach()

    def _fooling_loss(self, logits: Tensor, target: Target) -> Tensor:
        (fake,) = self._judge(target, structure_probabilities(logits, target.book.regions))
        return batch_mean(fooling_loss(fake), _complete(target))

    def _discriminator_loss(self, logits: Tensor, target: Target) -> Tensor:
        real, fake = self._judge(target, target.probabilities, structure_probabilities(logits, target.book.regions))
        return batch_mean(discriminator_loss(real, fake), _complete(target))

    def _judge(self, target: Target, *batches: Tensor) -> tuple[Tensor, ...]:
        """In one pass, since the discriminator judges each sample by itself."""
        shown = torch.cat([batch * target.counted for batch in batches])
        with self._hardware.autocast():
            return self.discriminator.network(shown).chunk(len(batches))


def _complete(target: Target) -> Tensor:
    all_known = target.looked_up(target.book.known.all(1, keepdim=True)).flatten(1)
    return (all_known | ~target.counted.flatten(1)).all(1) & all_known.any(1)
