"""Uncertainty-gated consistency under Gaussian noise (UA-MT) or learned contour noise (Ye)."""

import math
from dataclasses import dataclass

from torch import Tensor
from torch.nn.functional import mse_loss

from nnunet_ramp.functional import teaching
from nnunet_ramp.functional.target import Target
from nnunet_ramp.functional.views import ChannelScales, clamped_noise
from nnunet_ramp.ingredients.context import Hardware, Moment, batch_mean
from nnunet_ramp.ingredients.learner import Learner
from nnunet_ramp.ingredients.teacher import MeanTeacher
from nnunet_ramp.networks.dropout import ChannelDropout
from nnunet_ramp.recipe.settings import Consistency


@dataclass(frozen=True)
class Lesson:
    images: Tensor
    """The student's input."""
    probabilities: Tensor
    gate: Tensor
    regions: bool


class ConsistencyTerm:
    def __init__(
        self,
        settings: Consistency,
        teacher: MeanTeacher,
        noise: Learner | None,
        scales: ChannelScales,
        hardware: Hardware,
    ) -> None:
        self.noise = noise
        self._noise_logits = hardware.compile(noise.network) if noise else None
        self._settings = settings
        self._teacher = teacher
        self._dropout = ChannelDropout(teacher.network, settings.dropout)
        self._scales = scales
        self._hardware = hardware

    def prepare(self, images: Tensor, target: Target, moment: Moment) -> Lesson:
        """Ask the teacher several times, and train the noise network on how unsure it was."""
        strength = None
        if self._noise_logits is not None:
            with self._hardware.autocast():
                strength = self._noise_logits(images).float().sigmoid()
        mean = self._ask_teacher(images, strength, target, moment)
        for _ in range(self._settings.passes - 1):
            mean += self._ask_teacher(images, strength, target, moment)
        mean /= self._settings.passes
        uncertainty = teaching.uncertainty(mean, target.book.regions)
        gate = (uncertainty < teaching.uncertainty_limit(moment.progress)) & target.counted
        moment.measurements["consistency_gate"] = teaching.share_of(gate, teaching.open_voxels(target))
        moment.show("teacher's input", images[0])
        moment.show("uncertainty", uncertainty[0])
        if self.noise is not None and strength is not None:
            loss = mse_loss(strength, (uncertainty / math.log(2)).clamp_max(1))
            self.noise.learn(loss)
            moment.measurements["noise_network"] = loss.detach()
            moment.show("contour noise", strength[0])
            images = self._noisy(images, strength, moment)
        return Lesson(images, mean, gate, target.book.regions)

    def loss(self, logits: Tensor, lesson: Lesson, moment: Moment) -> Tensor:
        student = logits.float().sigmoid() if lesson.regions else logits.float().softmax(1)
        error = batch_mean(teaching.squared_error(student, lesson.probabilities), lesson.gate)
        moment.measurements["consistency"] = error.detach()
        return self._settings.weight * teaching.ramp_up(moment.progress) * error

    def _ask_teacher(self, images: Tensor, strength: Tensor | None, target: Target, moment: Moment) -> Tensor:
        with self._dropout.active(len(images), moment.generator):
            return teaching.constrained(self._teacher(self._noisy(images, strength, moment)), target)

    def _noisy(self, images: Tensor, strength: Tensor | None, moment: Moment) -> Tensor:
        field = moment.gaussian(images[:, : len(self._scales.mean)].shape)
        if strength is None or self._settings.contour is None:
            noise = clamped_noise(field, self._settings.noise)
        else:
            noise = clamped_noise(field, self._settings.contour.scale) * strength.detach()
        return self._scales.within(images, lambda scans: scans + noise)
