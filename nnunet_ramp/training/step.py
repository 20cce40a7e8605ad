"""The training step, top to bottom."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from nnunet_ramp.functional import teaching
from nnunet_ramp.functional.target import Target
from nnunet_ramp.functional.views import DrawnDistortion
from nnunet_ramp.ingredients.context import Moment
from nnunet_ramp.ingredients.distortion import draw_distortion
from nnunet_ramp.ingredients.region_mixing import draw_boxes
from nnunet_ramp.recipe.settings import Distortion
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
    consistency, completion, rescue = kit.recipe.consistency, kit.recipe.completion, kit.recipe.rescue
    _show(moment, "sample", images, "labels", given, size - 1)
    if kit.teacher:
        kit.teacher.follow(moment.number)

    # Consistency takes the leading, open samples. A rank that has none still runs it, to stay in step with the others.
    asked, reserved = slice(max(1, batch.open)), batch.open if consistency else 0
    lesson = kit.consistency.prepare(images[asked], given[asked], moment) if kit.consistency else None

    # The teacher completes the labels on the plain view: those that it is sure of, and for the discriminator all.
    targets, boxes = [given], None
    if completion and kit.completer and kit.teacher and kit.completer.is_due(moment):
        logits = kit.teacher(images)
        targets.append(kit.completer.complete(logits, given, moment))
        targets += [teaching.completed(logits, given, confidence=0)] if kit.adversarial else []
        del logits
        if completion.mixing:
            boxes = draw_boxes(completion.mixing, range(reserved, size), size, images.shape, moment)

    # The student gets a harder view.
    if lesson:
        images = torch.cat([lesson.images[:reserved], images[reserved:]])
    distortion = _drawn_distortion(kit, images, reserved, moment)
    if boxes is not None or distortion:
        taught = [lesson.probabilities, lesson.gate] if lesson else []
        images, targets, taught = kit.student_view(images, targets, taught, boxes, distortion, kit.scales)
        lesson = lesson and replace(lesson, probabilities=taught[0], gate=taught[1])
        name = "its labels" if len(targets) == 1 else "completed labels"
        _show(moment, "student's view", images, name, targets[:2][-1], size - 1)
    if consistency and consistency.contour and not consistency.contour.supervised:
        targets[0] = targets[0].changed(lambda values: torch.cat([0 * values[:reserved], values[reserved:]]))
    targets = [target[:size] for target in targets]

    student.optimizer.zero_grad(set_to_none=True)
    with kit.hardware.autocast(), kit.dropout.active(size, moment.generator) if kit.dropout else nullcontext():
        outputs = student.network(images[:size])
    outputs = outputs if isinstance(outputs, list | tuple) else [outputs]

    rescuing = torch.full((), bool(rescue and moment.number >= rescue.after), device=images.device)
    loss, *on_completed = student.loss(outputs, targets[:2], kit.rescue_record, rescuing)
    moment.measurements["marginal"] = loss.detach()
    if completion and on_completed:
        moment.measurements["completion"] = on_completed[0].detach()
        loss = loss + completion.weight * on_completed[0]
    if kit.consistency and lesson:
        lesson = replace(lesson, gate=lesson.gate & bool(reserved))
        loss = loss + kit.consistency.loss(outputs[0][asked], lesson, moment)
    if kit.adversarial:
        loss = loss + kit.adversarial.loss(outputs[0], targets[-1], moment)
    moment.measurements["loss"] = loss.detach()

    (loss if student.scaler is None else student.scaler.scale(loss)).backward()
    # Before the student's optimiser, whose scaler waits for the GPU: until then, queueing this work costs no time.
    if kit.adversarial:
        kit.adversarial.learn(outputs[0], targets[-1], moment)
    _descend(student)


def _drawn_distortion(kit: Kit, images: Tensor, reserved: int, moment: Moment) -> DrawnDistortion | None:
    """The recipe's distortion is for the supervised samples, and consistency says whether its own get one."""
    settings, consistency = kit.recipe.distortion, kit.recipe.consistency
    start = 0 if consistency and consistency.distorted else reserved
    stop = len(images) if settings else reserved
    if start >= stop:
        return None
    scans = images[:, : len(kit.scales.mean)]
    return draw_distortion(settings or Distortion(), scans.shape, slice(start, stop), moment)


def _show(moment: Moment, image_name: str, images: Tensor, labels_name: str, target: Target, sample: int) -> None:
    if moment.pictures is not None:
        moment.show(image_name, images[sample])
        moment.show(labels_name, target[sample : sample + 1].probabilities[0])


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
