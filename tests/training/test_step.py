from pathlib import Path

import pytest
import torch
from nnunetv2.run.run_training import get_trainer_from_args
from torch.utils._python_dispatch import TorchDispatchMode

from nnunet_ramp.adapter.base import RampTrainer
from nnunet_ramp.ingredients.consistency import Lesson
from nnunet_ramp.ingredients.context import Hardware
from nnunet_ramp.ingredients.teacher import MeanTeacher
from nnunet_ramp.recipe.overrides import flattened
from nnunet_ramp.training import step
from nnunet_ramp.training.data.batch import unpacked
from tests.support.targets import ABC, target_of
from tests.training.trainers import FLAT, FULL, SOLID, SUFFIXES, started, stepped, trainer_for, weights_of

EVERYTHING = ["adversarial=on", "teacher.consistency.contour=on", "teacher.consistency.passes=2"]
EVERYTHING += ["vicinal=on", "rotation_limit=on", "teacher.completion.min_dice=0", "rescue.after=0"]


def test_with_everything_off_a_step_is_stock_nnunets(planned):
    ours = started(FULL, "_Marginal")
    stock = get_trainer_from_args(str(FULL), ours.configuration_name, "all", device=torch.device("cpu"))
    stock.initialize()
    stock.network.load_state_dict(ours.network.state_dict())
    for _ in range(3):
        batch = next(ours.dataloader_train)
        labels = (unpacked(batch, ours.device).target.probabilities * torch.arange(1, 4).view(3, 1, 1)).sum(1, True)
        target = [
            torch.nn.functional.interpolate(labels, scale_factor=scale, mode="nearest-exact")
            for scale in stock._get_deep_supervision_scales()
        ]
        expected = stock.train_step({"data": batch["data"], "target": target})["loss"]
        assert ours.train_step(batch)["loss"].item() == pytest.approx(expected, abs=1e-5)
    for mine, theirs in zip(ours.network.parameters(), stock.network.parameters(), strict=True):
        assert torch.allclose(mine, theirs, atol=1e-4)


@pytest.mark.parametrize("dataset", [FLAT, SOLID])
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_every_trainer_moves_all_its_networks_and_measures_all_its_terms(planned, dataset, suffix):
    trainer = started(dataset, suffix)
    before = weights_of(trainer)
    last = stepped(trainer)[-1]
    assert set(last) == {"loss", *trainer.kit.measured}
    assert all(value.isfinite() for name, value in last.items() if not name.endswith("_gate"))
    for name, weights in weights_of(trainer).items():
        assert not torch.equal(weights, before[name]), name


@pytest.mark.parametrize("dataset", [FLAT, SOLID])
@pytest.mark.parametrize("recipe", [*([suffix] for suffix in SUFFIXES), ["", "distortion=off"], ["", "teacher=off"]])
def test_pictures_are_drawn_before_and_after_the_teacher_starts(planned, dataset, recipe):
    trainer = started(dataset, *recipe, "steps_per_epoch=1")
    trainer.save_every = 1
    for trainer.current_epoch in range(2):
        stepped(trainer, 1)
    assert len(list(Path(trainer.output_folder).glob("samples/*.png"))) == 2


@pytest.mark.parametrize("moving", ["student", "noise", "discriminator"])
def test_each_optimiser_moves_only_its_own_network(planned, moving):
    trainer = started(FLAT, "_Full", "teacher.completion.start=0")
    optimisers = {"student": trainer.optimizer} | {
        n: trainer.kit.saved[n].optimizer for n in ("noise", "discriminator")
    }
    for name, optimiser in optimisers.items():
        for group in optimiser.param_groups:
            group["lr"] *= name == moving
    trainer.lr_scheduler = None
    before = weights_of(trainer)
    stepped(trainer, 2)
    after = weights_of(trainer)
    assert [name for name in optimisers if not torch.equal(before[name], after[name])] == [moving]
    assert all(weights.grad is None for part in trainer.kit.saved.values() for weights in part.network.parameters())


@pytest.mark.parametrize("dataset", [FLAT, SOLID])
def test_a_network_starts_at_the_prior(planned, dataset):
    for head in started(dataset, "", "prior.foreground=0.06").network.decoder.seg_layers:
        assert head.bias.softmax(0).tolist() == pytest.approx([0.94, 0.02, 0.02, 0.02])


def test_the_rescue_changes_no_weight_before_its_step(planned):
    def result(setting, steps):
        trainer = started(FLAT, "", setting)
        stepped(trainer, steps)
        return weights_of(trainer)["student"]

    assert torch.equal(result("rescue.after=2", 2), result("rescue=off", 2))
    assert not torch.equal(result("rescue.after=2", 3), result("rescue=off", 3))


def test_the_teacher_predicts_only_in_the_steps_that_are_due(planned):
    trainer = started(FLAT, "", "epochs=5", "teacher.completion.start=0.4", "teacher.completion.every=2")
    predicted = []
    trainer.kit.teacher.network.register_forward_hook(lambda *_: predicted.append(trainer.kit.steps_done - 1))
    completed = [number for number, measured in enumerate(stepped(trainer, 10)) if "completion" in measured]
    assert predicted == completed == [5, 7, 9]


def test_the_teacher_leaves_a_structure_open_until_it_has_learnt_it(planned):
    kit = started(FLAT).kit
    truth = torch.tensor([0, 1, 2, 3]).expand(3, 1, 1, 4)
    given = target_of(truth * (truth == torch.arange(1, 4).view(3, 1, 1, 1)), "abc", ABC)

    def completed(predicted):
        logits = 9.0 * torch.nn.functional.one_hot(torch.tensor(predicted), 4).T.expand(3, 4, 4)[:, :, None]
        return kit.completer.complete(logits, given, kit.next_moment())

    # The first sample is annotated for structure 1 alone. The teacher finds 2, and overlooks 3.
    filled = completed([0, 1, 2, 0])
    assert filled.known[0].flatten(1).all(1).tolist() == [True, True, False]
    assert not filled.known[0, 2].any()
    assert filled.probabilities[0].sum((1, 2)).tolist() == [1, 1, 0]
    assert completed([0, 1, 2, 3]).probabilities[0].sum((1, 2)).tolist() == [1, 1, 1]


def test_the_teacher_is_the_running_mean_until_its_decay_is_reached():
    student = torch.nn.Linear(1, 1, bias=False)
    teacher = MeanTeacher(torch.nn.Linear(1, 1, bias=False), student, 0.6, Hardware(torch.device("cpu")))
    seen = []
    for number, value in enumerate([4.0, 2.0, 8.0]):
        student.weight.data.fill_(value)
        teacher.follow(number)
        seen.append(teacher.network.weight.item())
    assert seen == pytest.approx([4, 3, 0.6 * 3 + 0.4 * 8])


CHANGES = {
    "seed": 1,
    "mirroring": "on",
    "epochs": 3,
    "steps_per_epoch": 3,
    "muon.learning_rate": 0.1,
    "muon.weight_decay": 1,
    "muon.warm_up": 0.9,
    "muon.full_rate_steps": 1,
    "muon.cpu_block": 4,
    "rescue.weight": 2,
    "rescue.below": 0.1,
    "rescue.after": 2,
    "teacher.consistency.distorted": "off",
    "teacher.consistency.contour.supervised": "on",
    "prior.foreground": 0.5,
    "teacher.completion.min_dice": 1,
    "rotation_limit.degrees": 90,
    "distortion.shift": 0,
    "distortion.bend": 0,
    "distortion.shading": 0,
    "distortion.min_gamma": 0.2,
    "distortion.max_gamma": 3,
    "distortion.gain": 0.9,
    "distortion.noise": 1,
    "vicinal.alpha": "inf",
    "vicinal.share": 0.1,
    "vicinal.until": 1,
    "vicinal.max_cases": 2,
    "vicinal.epsilon": 0.5,
    "adversarial.weight": 1,
    "adversarial.learning_rate": 0.1,
    "teacher.decay": 0.1,
    "teacher.labelled_share": 0.8,
    "teacher.completion.start": 0,
    "teacher.completion.every": 2,
    "teacher.completion.confidence": 0.99,
    "teacher.completion.weight": 0.4,
    "teacher.completion.mixing.share": 0.1,
    "teacher.completion.mixing.min_side": 0.1,
    "teacher.completion.mixing.max_side": 1,
    "teacher.consistency.passes": 1,
    "teacher.consistency.weight": 5,
    "teacher.consistency.dropout": 0.5,
    "teacher.consistency.contour.scale": 2,
    "teacher.consistency.contour.learning_rate": 0.1,
}


def test_every_setting_changes_the_result(planned):
    def result(*settings):
        trainer = started(FLAT, "", *settings)
        stepped(trainer)
        return torch.cat(list(weights_of(trainer).values()))

    # Weak labels, the balance, bfloat16 and the number of validation steps have tests of their own.
    elsewhere = {"vicinal.weak_labels", "balance.power", "validation_steps", "teacher.consistency.noise", "bfloat16"}
    elsewhere |= {"continue_from"}
    recipe = trainer_for(FLAT, "", *EVERYTHING).run.recipe
    assert {key for key, _ in flattened(recipe.model_dump())} == {*CHANGES, *elsewhere}
    unchanged = result(*EVERYTHING)
    assert torch.equal(unchanged, result(*EVERYTHING))
    assert [
        key for key, value in CHANGES.items() if torch.equal(unchanged, result(*EVERYTHING, f"{key}={value}"))
    ] == []
    assert not torch.equal(result("teacher.consistency.noise=0.1"), result("teacher.consistency.noise=1"))


def test_contour_noise_reaches_only_the_open_samples_and_those_are_not_supervised(planned):
    trainer = started(FLAT, "_ContourNoise", "teacher.consistency.distorted=off", "teacher.labelled_share=0.5")
    batch = unpacked(next(trainer.dataloader_train), trainer.device)
    seen = {}
    trainer.network.register_forward_pre_hook(lambda _, inputs: seen.update(images=inputs[0]))

    def loss(outputs, targets, *rescue):
        seen["known"] = targets[0].known.flatten(1).any(1)
        return trainer.loss(outputs, targets, *rescue)

    step.train_step(
        step.Student(trainer.network, loss, trainer.optimizer), trainer.kit, batch, trainer.kit.next_moment()
    )
    noise = (seen["images"] - batch.images).abs().flatten(1).amax(1)
    assert (noise > 0).tolist() == (~seen["known"]).tolist() == [True] * 3 + [False] * 3
    assert noise.max() <= 0.6


@pytest.mark.parametrize("dataset", [FLAT, SOLID])
@pytest.mark.parametrize("suffix", ["", "_Full"])
def test_the_student_gets_labels_that_lie_on_its_view(planned, dataset, suffix):
    plain = [f"distortion.{name}" for name in ("shading=0", "min_gamma=1", "max_gamma=1", "gain=0", "noise=0")]
    trainer = started(dataset, suffix, "teacher.completion.start=0", *plain)
    batch = unpacked(next(trainer.dataloader_train), trainer.device)
    batch.images[:] = 10 * (batch.target.probabilities.sum(1, keepdim=True) > 0)
    seen, targets = {}, []
    trainer.network.register_forward_pre_hook(lambda _, inputs: seen.update(images=inputs[0]))

    def loss(outputs, both, *rescue):
        targets.extend(target.probabilities.sum(1, keepdim=True) > 0 for target in both)
        return trainer.loss(outputs, both, *rescue)

    step.train_step(
        step.Student(trainer.network, loss, trainer.optimizer), trainer.kit, batch, trainer.kit.next_moment()
    )
    (given, completed), marked = targets, seen["images"][:, :1] > 5
    assert not torch.equal(marked, batch.images[: batch.size, :1] > 5)
    assert torch.equal(given, marked)
    assert completed[marked].all()


@pytest.mark.parametrize(("dataset", "precision"), [(FLAT, torch.float16), (SOLID, torch.bfloat16)])
def test_autocast_with_a_gradient_scaler(planned, monkeypatch, dataset, precision):
    exact = stepped(started(dataset, "_Full", "teacher.completion.start=0"), 1)[0]
    monkeypatch.setattr(RampTrainer, "_hardware", lambda self: Hardware(self.device, precision))
    trainer = started(dataset, "_Full", "teacher.completion.start=0")
    trainer.grad_scaler = torch.amp.GradScaler("cpu", init_scale=256)
    trainer.network.register_forward_hook(lambda _, __, outputs: types.add(outputs[0].dtype))
    types, before = set(), weights_of(trainer)
    first = stepped(trainer, 3)[0]
    assert types == {precision}
    assert all(value.dtype == torch.float32 for value in first.values())
    assert first["loss"].item() == pytest.approx(exact["loss"].item(), abs=0.05)
    assert all(after.isfinite().all() and not after.equal(before[name]) for name, after in weights_of(trainer).items())


@pytest.mark.parametrize(
    ("native", "setting", "precision"),
    [(True, "on", torch.bfloat16), (True, "off", torch.float32), (False, "on", torch.float32)],
)
def test_a_cpu_trains_in_bfloat16_where_it_has_that(planned, monkeypatch, native, setting, precision):
    monkeypatch.setattr("nnunet_ramp.networks.cpu_layout.cpu_has_bfloat16", lambda: native)
    trainer, types = started(FLAT, "", f"bfloat16={setting}"), set()
    trainer.network.register_forward_hook(lambda _, __, outputs: types.add(outputs[0].dtype))
    assert stepped(trainer, 1)[0]["loss"].isfinite()
    assert types == {precision}


def test_a_torch_without_distributed_trains(planned, monkeypatch):
    monkeypatch.setattr(torch.distributed, "is_available", lambda: False)
    monkeypatch.delattr(torch.distributed, "is_initialized")
    assert stepped(started(FLAT, "_Full"))[-1]["completion"].isfinite()


def test_the_teachers_lesson_lies_on_the_students_distorted_view(planned):
    trainer = started(FLAT, "_MeanTeacher")
    batch = unpacked(next(trainer.dataloader_train), trainer.device)
    batch.images[:] = 100 * (batch.images > 0)
    seen, term = {}, trainer.kit.consistency
    bright = (batch.images[: batch.open] > 0).float()
    term.prepare = lambda images, *_: Lesson(images, bright, torch.ones_like(bright, dtype=torch.bool), False)
    term.loss = lambda logits, lesson, moment: seen.update(lesson=lesson) or 0
    trainer.network.register_forward_pre_hook(lambda _, inputs: seen.update(images=inputs[0]))
    student = step.Student(trainer.network, trainer.loss, trainer.optimizer)
    step.train_step(student, trainer.kit, batch, trainer.kit.next_moment())
    assert not torch.equal(seen["lesson"].probabilities, bright)
    assert torch.equal(seen["lesson"].probabilities > 0, seen["images"][: batch.open] > 50)
    assert torch.equal(seen["images"][batch.open :], batch.images[batch.open :])


def test_compiled_networks_train_as_the_plain_ones_do(planned, monkeypatch):
    """Traced with both passes, but without generating C++, which takes minutes."""
    settings = ("_Full", "teacher.completion.start=0", "teacher.consistency.passes=2")
    plain = stepped(started(FLAT, *settings), 2)
    torch.compiler.reset()
    compile_graphs = torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda model, **options: compile_graphs(model, **options, backend="aot_eager")
    )
    monkeypatch.setattr(RampTrainer, "_do_i_compile", lambda self: True)
    trainer = started(FLAT, *settings)
    assert hasattr(trainer.network, "_orig_mod")
    for compiled, expected in zip(stepped(trainer, 2), plain, strict=True):
        assert {k: v.item() for k, v in compiled.items()} == pytest.approx(
            {k: v.item() for k, v in expected.items()}, abs=2e-3
        )


def test_a_step_reads_no_value_back_to_the_host(planned):
    """On a GPU, these operations wait for all queued work."""
    waits = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, arguments=(), options=None):
            name = operation.__name__.partition(".")[0]
            if name in ("_local_scalar_dense", "nonzero", "masked_select", "index", "equal", "_unique2"):
                waits.append(name)
            return operation(*arguments, **(options or {}))

    trainer = started(FLAT, "_Full", "teacher.completion.start=0")
    for name in ("noise", "discriminator"):
        trainer.kit.saved[name].optimizer.param_groups[0]["fused"] = True  # As on a GPU.
    trainer.optimizer.param_groups[1]["fused"] = True  # On a GPU, AdamW's count of steps stays on the host.
    batch = next(trainer.dataloader_train)
    with Watch():
        trainer.train_step(batch)
        assert waits == []
        torch.ones(1).item()
    assert waits == ["_local_scalar_dense"]
