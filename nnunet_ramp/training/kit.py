"""A recipe turned into objects."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn

from nnunet_ramp.functional.views import ChannelScales, student_view
from nnunet_ramp.ingredients.adversarial import AdversarialTerm
from nnunet_ramp.ingredients.completion import Completer
from nnunet_ramp.ingredients.consistency import ConsistencyTerm
from nnunet_ramp.ingredients.context import Hardware, Moment
from nnunet_ramp.ingredients.learner import Learner
from nnunet_ramp.ingredients.teacher import MeanTeacher
from nnunet_ramp.networks.discriminator import Discriminator
from nnunet_ramp.networks.dropout import ChannelDropout
from nnunet_ramp.recipe.settings import Recipe


class Kit:
    """Everything that trains beside the student, and the count of steps that all schedules follow.

    Args:
        student: The bare network, before it is compiled or wrapped.
        build: Makes a network like the student without deep supervision, given its number of outputs.
        structures: K.
        steps: The length of the whole training.
    """

    def __init__(
        self,
        recipe: Recipe,
        student: Any,
        build: Callable[[int], nn.Module],
        structures: int,
        scales: ChannelScales,
        steps: int,
        hardware: Hardware,
    ) -> None:
        self.recipe = recipe
        self.scales = scales
        self.steps = steps
        self.hardware = hardware
        self.steps_done = 0
        self.seed = int(np.random.default_rng().integers(2**31)) if recipe.seed is None else recipe.seed
        self.student_view = hardware.compile(student_view)
        self.rescue_record = torch.zeros((3, structures), device=hardware.device) if recipe.rescue else None
        self.teacher: MeanTeacher | None = None
        self.completer = Completer(recipe.completion, structures, hardware) if recipe.completion else None
        self.consistency: ConsistencyTerm | None = None
        self.dropout: ChannelDropout | None = None
        self.adversarial: AdversarialTerm | None = None
        self.saved: dict[str, MeanTeacher | Learner] = {}
        if recipe.teacher:
            outputs = student.decoder.seg_layers[-1].out_channels
            self.saved["teacher"] = self.teacher = MeanTeacher(build(outputs), student, recipe.teacher.decay, hardware)
        if self.teacher and (consistency := recipe.consistency):
            noise = None
            if consistency.contour:
                self.saved["noise"] = noise = Learner(build(1), consistency.contour.learning_rate, hardware)
            self.consistency = ConsistencyTerm(consistency, self.teacher, noise, scales, hardware)
            # Dropout measures uncertainty only in a network that was trained with it.
            self.dropout = ChannelDropout(student, consistency.dropout)
        if recipe.adversarial:
            network = Discriminator(structures, student.encoder.output_channels, student.encoder.strides)
            self.saved["discriminator"] = discriminator = Learner(network, recipe.adversarial.learning_rate, hardware)
            self.adversarial = AdversarialTerm(recipe.adversarial, discriminator, hardware)

    @property
    def progress(self) -> float:
        return min(1.0, self.steps_done / self.steps)

    @property
    def measured(self) -> list[str]:
        """The names of all that a step may measure, beside the total loss."""
        names = ["marginal"]
        names += ["completion", "completion_gate", "structures_learnt"] if self.recipe.completion else []
        names += ["consistency", "consistency_gate"] if self.consistency else []
        names += ["noise_network"] if "noise" in self.saved else []
        return names + (["adversarial", "discriminator"] if self.adversarial else [])

    def next_moment(self, rank: int = 0, with_pictures: bool = False) -> Moment:
        random = np.random.default_rng([self.seed, self.steps_done, rank])
        generator = torch.Generator(self.hardware.device).manual_seed(int(random.integers(2**62)))
        moment = Moment(self.steps_done, self.progress, random, generator, pictures={} if with_pictures else None)
        self.steps_done += 1
        return moment

    def state_dict(self) -> dict[str, Any]:
        parts = {name: part.state_dict() for name, part in self.saved.items()}
        parts |= {"completer": self.completer.state_dict()} if self.completer else {}
        return {"seed": self.seed, "steps_done": self.steps_done, "rescue": self.rescue_record, **parts}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.seed, self.steps_done = state["seed"], state["steps_done"]
        for name, part in self.saved.items():
            part.load_state_dict(state[name])
        if self.rescue_record is not None:
            self.rescue_record.copy_(state["rescue"])
        if self.completer:
            self.completer.load_state_dict(state["completer"])
