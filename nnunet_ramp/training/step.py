"""The training step, top to bottom."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from nnunet_ramp.functional import teaching
from nnunet_ramp.functional.target import Target
from nnunet_ramp.ingredients.context import Moment
from nnunet_ramp.ingredients.distortion import draw_distortion
from nnunet_ramp.ingredients.region_mixing import draw_boxes
from nnunet_ramp.training.data.batch import Batch
from nnunet_ramp.training.kit import Kit

_GRADIENT_LIMIT = 12  # As in nnU-Net.


@dataclass(frozen=True)
class Student:
    """nnU-Net's own network, with what nnU-Net trains it by."""

    network: nn.Module
    loss: Callable[..., Tensor]
    """A `DeepMarginalLoss`, perhaps compiled."""
    optimizer: torch.optim.Optimizer
    scaler: Any = None


def train_step(student: Student, kit: Kit, batch: Batch, moment: Moment) -> None:
    """Train everything on one batch. Losses and shares are left in `moment.measurements`."""
    images, given, size = batch.images, batch.target, batch.size
    moment.show("sample", images[size - 1])
    moment.show("labels", given.probabilities[size - 1])
    if kit.teacher:
        kit.teacher.follow(moment.number)

    # Consistency takes the leading, open samples. A rank that has none still runs it, to stay in step with the others.
    lesson = None
    asked = slice(max(1, batch.open))
    if kit.consistency:
        lesson = kit.consistency.prepare(images[asked], given[asked], moment)
        lesson = lesson if batch.open else None
    reserved = batch.open if lesson else 0

    # The teacher completes the labels on the plain view, and the student gets a harder one.
    completion = kit.recipe.completion
    filled = whole = boxes = distortion = None
    if completion and kit.completer and kit.teacher and moment.progress >= completion.start:
        logits = kit.teacher(images)
        filled = kit.completer.complete(logits, given, moment)
        whole = teaching.completed(logits, given, confidence=0) if kit.adversarial else None
        del logits
        if completion.mixing:
            boxes = draw_boxes(completion.mixing, range(reserved, size), size, images.shape, moment)
    if kit.recipe.distortion:
        distortion = draw_distortion(kit.recipe.distortion, images[:, : kit.channels].shape, reserved, moment)
    if boxes is not None or distortion:
        images, (given, filled, whole) = kit.student_view(images, (given, filled, whole), boxes, distortion)
    if distortion or filled:
        moment.show("student's view", images[size - 1])
        moment.show("completed labels" if filled else "its labels", (filled or given).probabilities[size - 1])
    if lesson:
        images = torch.cat([lesson.images, images[reserved:]])
        if kit.consistency and kit.consistency.noise:
            given = _withheld(given, reserved)  # Supervision sees clean inputs only.

    student.optimizer.zero_grad(set_to_none=True)
    with kit.hardware.autocast(), kit.dropout.active(size, moment.generator) if kit.dropout else nullcontext():
        outputs = student.network(images[:size])
    outputs = outputs if isinstance(outputs, list | tuple) else [outputs]

    loss = student.loss(outputs, given[:size], recompute=filled is not None)
    moment.measurements["marginal"] = loss.detach()
    if completion and filled is not None:
        completion_loss = student.loss(outputs, filled[:size], recompute=True)
        moment.measurements["completion"] = completion_loss.detach()
        loss = loss + completion.weight * completion_loss
    if kit.consistency and lesson:
        loss = loss + kit.consistency.loss(outputs[0][asked], lesson, moment)
    if kit.adversarial:
        loss = loss + kit.adversarial.loss(outputs[0], (whole or given)[:size], moment)
    moment.measurements["loss"] = loss.detach()

    (loss if student.scaler is None else student.scaler.scale(loss)).backward()
    # Before the student's optimiser, whose scaler waits for the GPU: until then, queueing this work costs no time.
    if kit.adversarial:
        kit.adversarial.learn(outputs[0], (whole or given)[:size], moment)
    _descend(student)


def _withheld(target: Target, samples: int) -> Target:
    """The target with nothing known about its first samples."""
    probabilities, known = target.probabilities.clone(), target.known.clone()
    probabilities[:samples], known[:samples] = 0, False
    return replace(target, probabilities=probabilities, known=known)


def _descend(student: Student) -> None:
    weights = [each for group in student.optimizer.param_groups for each in group["params"]]
    if student.scaler is None:
        nn.utils.clip_grad_norm_(weights, _GRADIENT_LIMIT)
        student.optimizer.step()
    else:
        student.scaler.unscale_(student.optimizer)
        nn.utils.clip_grad_norm_(weights, _GRADIENT_LIMIT)
        student.scaler.step(student.optimizer)
        student.scaler.update()
