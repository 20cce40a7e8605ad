"""The nnU-Net trainer behind all of ours. It only translates nnU-Net's hooks."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.utilities.default_n_proc_DA import get_allowed_n_proc_DA
from torch import Tensor, distributed
from torch.nn.parallel import DistributedDataParallel

from nnunet_ramp.adapter import checkpoints, progress_plots, training_log
from nnunet_ramp.adapter.continuing import Start, find_start, take_over
from nnunet_ramp.adapter.guards import check_weights_finite, guarding, without_traceback
from nnunet_ramp.adapter.loaders import build_loaders, in_workers
from nnunet_ramp.adapter.preflight import Run, check_previous_stage, plan_run
from nnunet_ramp.adapter.validation import validate
from nnunet_ramp.annotation.table import without_case_names
from nnunet_ramp.atomic import write_text
from nnunet_ramp.functional.marginal import DeepMarginalLoss
from nnunet_ramp.functional.voxel_sums import overlap_counts
from nnunet_ramp.ingredients.context import Hardware, over_ranks
from nnunet_ramp.networks.cpu_layout import trains_in_bfloat16
from nnunet_ramp.networks.prior import start_at_prior
from nnunet_ramp.recipe.overrides import overridden
from nnunet_ramp.recipe.settings import Recipe, Rescue
from nnunet_ramp.storage.folders import version_in
from nnunet_ramp.storage.model.succession import make_way
from nnunet_ramp.storage.model.trained_model import NOT_HELD_OUT, Model
from nnunet_ramp.training.data.batch import unpacked
from nnunet_ramp.training.data.channel_scales import channel_scales
from nnunet_ramp.training.kit import Kit
from nnunet_ramp.training.optimiser import LinearSchedule, MuonWithAdamW
from nnunet_ramp.training.step import Student, train_step

_LOG_PREFIX = "ramp/"
_MILESTONES = 20  # Checkpoints and sample pictures per run. At 1,000 epochs that is nnU-Net's own rhythm.
_STOCK_VALUES: dict[str, Any] = {
    "num_epochs": 1000,
    "num_iterations_per_epoch": 250,
    "num_val_iterations_per_epoch": 50,
    "initial_lr": 1e-2,
}


class RampTrainer(nnUNetTrainer):
    recipe: ClassVar[Recipe]
    adapts: ClassVar[bool] = False
    """Whether it drops the ingredients that the dataset has no use for."""
    draws = True
    """Whether it leaves sample pictures and `progress_terms.png` in its fold."""
    # nnU-Net's own, which it leaves untyped.
    is_ddp: bool
    network: Any
    grad_scaler: Any

    def __init__(
        self,
        plans: dict[str, Any],
        configuration: str,
        fold: int | str,
        dataset_json: dict[str, Any],
        device: torch.device = torch.device("cuda"),  # noqa: B008 - nnU-Net's signature
    ) -> None:
        with without_traceback():
            super().__init__(plans, configuration, fold, without_case_names(dataset_json), device)
            if self.is_ddp:
                self.device = torch.device("cuda", torch.cuda.current_device()) if device.type == "cuda" else device
                self.grad_scaler = self.grad_scaler if device.type == "cuda" else None
            managers = self.plans_manager, self.configuration_manager
            self._from_recipe = dict(_STOCK_VALUES)
            self._follow(plan_run(type(self).__name__, self.recipe, self.adapts, *managers, fold))
        self._progress = torch.zeros(())
        self._resumed = False
        self._start: Start | None = None
        self._inherited: list[str] = []

    @classmethod
    def recipe_with(cls, **settings: Any) -> Recipe:
        """This trainer's recipe with other settings, for a subclass: `recipe_with(epochs=100, teacher=False)`."""
        return overridden(cls.recipe, settings)

    def _follow(self, run: Run) -> None:
        """Take the length and the rate from the recipe, but for those that a subclass or a mixin has set."""
        self.run, recipe = run, run.recipe
        wanted = {
            "num_epochs": recipe.epochs,
            "num_iterations_per_epoch": recipe.steps_per_epoch,
            "num_val_iterations_per_epoch": recipe.validation_steps,
            "initial_lr": recipe.muon.learning_rate if recipe.muon else _STOCK_VALUES["initial_lr"],
        }
        for name, value in wanted.items():
            if getattr(self, name) == self._from_recipe[name]:
                setattr(self, name, value)
        self._from_recipe = wanted

    def initialize(self) -> None:
        recipe, configuration = self.run.recipe, self.configuration_manager
        with without_traceback():
            check_previous_stage(self.run, self.folder_with_segs_from_previous_stage, self.fold)
        self.save_every: int = min(self.save_every, max(1, self.num_epochs // _MILESTONES))
        if recipe.seed is not None:
            torch.manual_seed(recipe.seed)
            np.random.seed([recipe.seed, self.local_rank])
        # nnU-Net would wrap the network for the GPU with this rank's number, which holds on one machine only.
        is_ddp, self.is_ddp = self.is_ddp, False
        super().initialize()
        if recipe.prior:
            start_at_prior(self._bare_network(), recipe.prior.foreground, self.run.scheme.has_regions)

        if is_ddp:
            self.is_ddp = True
            self._set_batch_size_and_oversample()
            self.network = DistributedDataParallel(torch.nn.SyncBatchNorm.convert_sync_batchnorm(self.network))
            self.loss = self._build_loss()

        def build(outputs: int) -> torch.nn.Module:
            channels = self.num_input_channels
            return self.build_network_architecture(self.plans_manager, configuration, channels, outputs, False)

        training = self.run.fold.training
        files = self.dataset_class(self.preprocessed_dataset_folder, training)
        scales = channel_scales(configuration, files, training, self.device)
        steps, structures = self.num_epochs * self.num_iterations_per_epoch, len(self.run.scheme.structures)
        self.kit = Kit(recipe, self._bare_network(), build, structures, scales, steps, self._hardware())
        self.logger.local_logger.my_fantastic_logging |= {_LOG_PREFIX + name: [] for name in self.kit.measured}
        self._first_probe = self._probe()

    def _probe(self) -> list[float]:
        return next(self._bare_network().parameters()).flatten()[:8].tolist()

    def _hardware(self) -> Hardware:
        precision = torch.float16 if self.device.type == "cuda" else None
        network = self.configuration_manager.patch_size, self.configuration_manager.pool_op_kernel_sizes
        if self.device.type == "cpu" and self.run.recipe.bfloat16 and trains_in_bfloat16(*network):
            precision = torch.bfloat16
        # Static shapes: the U-Nets share one code object, so another batch size would slow the student's graph too.
        return (
            Hardware(self.device, precision, partial(torch.compile, dynamic=False))
            if self._do_i_compile()
            else Hardware(self.device, precision)
        )

    def configure_optimizers(self) -> tuple[Any, Any]:
        # nnU-Net has just built the network, and DDP has yet to fix its layout.
        network, hardware = self._bare_network(), self._hardware()
        hardware.placed(network)
        if (muon := self.run.recipe.muon) is None:
            return super().configure_optimizers()
        optimizer = MuonWithAdamW(network, muon, self.initial_lr, hardware.matrix_precision)
        return optimizer, LinearSchedule(
            optimizer, muon, self.initial_lr, self.num_epochs, self.num_iterations_per_epoch
        )

    def _bare_network(self) -> Any:
        network = getattr(self.network, "module", self.network)
        return getattr(network, "_orig_mod", network)

    def _build_loss(self) -> Callable[..., Tensor]:
        weights = super()._build_loss().weight_factors if self.enable_deep_supervision else [1.0]
        rescue = self.run.recipe.rescue or Rescue(weight=0)
        loss = DeepMarginalLoss(
            [float(weight) for weight in weights],
            batch_dice=self.configuration_manager.batch_dice,
            sums_regions=self.run.scheme.ignore is not None,
            rescue_weight=rescue.weight,
            rescue_below=rescue.below,
            over_ranks=over_ranks,
        )
        return self._hardware().compile(loss)

    def configure_rotation_dummyDA_mirroring_and_inital_patch_size(self) -> tuple[Any, ...]:
        *others, mirror_axes = super().configure_rotation_dummyDA_mirroring_and_inital_patch_size()
        # All axes or none: a rotation by 180 degrees turns a vertical flip into a left-right one.
        self.inference_allowed_mirroring_axes = mirror_axes if self.run.recipe.mirroring else None
        return (*others, self.inference_allowed_mirroring_axes)

    def do_split(self) -> tuple[list[str], list[str]]:
        return self.run.fold.training, self.run.fold.validation

    def get_dataloaders(self) -> tuple[Any, Any]:
        training, validation = build_loaders(self, self.run)
        self._progress = training.progress.fill_(self.kit.progress)
        workers, pin = get_allowed_n_proc_DA(), self.device.type == "cuda"
        return in_workers(training, workers, pin), in_workers(validation, workers and max(1, workers // 2), pin)

    def run_training(self) -> None:
        with without_traceback():
            if not self._resumed:
                # nnU-Net loads -pretrained_weights without telling the trainer.
                self._start = find_start(self, pretrained=self.was_initialized and self._probe() != self._first_probe)
            model, version = Model(Path(self.output_folder_base)), version_in(self.dataset_json)
            if self.local_rank == 0 and (kept := make_way(model, version, Path(self.log_file))):
                self.print_to_log_file(f"The model from before the dataset's update is now {kept.folder}")
            with guarding(Path(self.output_folder), first_rank=self.local_rank == 0):
                super().run_training()

    def on_train_start(self) -> None:
        if not self.was_initialized:
            self.initialize()
        folder, start, self._start = Path(self.output_folder), self._start, None
        if start and start.weights:  # The teacher copies the student in the first step.
            take_over(self._bare_network(), start, self.run.scheme, self.run.recipe.prior)
        self._inherited = start.lineage if start else self._inherited
        if self._resumed:
            self._best_ema = checkpoints.best_score(folder)
        elif self.local_rank == 0 and (earlier := checkpoints.set_aside_earlier_run(folder, Path(self.log_file))):
            self.print_to_log_file(f"This fold had been trained before. That run was moved to {earlier}")
        super().on_train_start()
        introduction = training_log.introduction(self.run, self.num_epochs, self.num_iterations_per_epoch)
        self.print_to_log_file("\n".join([introduction, *(start.notes if start else ())]), add_timestamp=False)
        if start and start.doubt and self.local_rank == 0:
            write_text(folder / NOT_HELD_OUT, start.doubt)
        self._log_doubt()

    def _log_doubt(self) -> None:
        for doubt in Model(Path(self.output_folder_base)).doubts([self.fold]):
            self.print_to_log_file(f"Warning: {doubt}", add_timestamp=False)

    def train_step(self, batch: dict[str, Any]) -> dict[str, Tensor]:
        last_of_epoch = (self.kit.steps_done + 1) % self.num_iterations_per_epoch == 0
        drawn = last_of_epoch and (self.current_epoch + 1) % self.save_every == 0 and self.local_rank == 0
        moment = self.kit.next_moment(self.local_rank, with_pictures=drawn and self.draws)
        if isinstance(self.lr_scheduler, LinearSchedule):
            self.lr_scheduler.set_step(moment.number)
        self._progress.fill_(self.kit.progress)
        student = Student(self.network, self.loss, self.optimizer, self.grad_scaler)
        train_step(student, self.kit, unpacked(batch, self.device), moment)
        if moment.pictures:
            path = Path(self.output_folder) / "samples" / f"epoch_{self.current_epoch:04d}.png"
            progress_plots.draw_samples(moment.pictures, path)
        return moment.measurements

    def on_train_epoch_end(self, train_outputs: list[dict[str, Tensor]]) -> None:
        check_weights_finite(self._bare_network())
        loss, terms = training_log.epoch_means(train_outputs, self.kit.measured)
        self.logger.log("train_losses", loss, self.current_epoch)
        for name, mean in terms.items():
            self.logger.log(_LOG_PREFIX + name, mean, self.current_epoch)
        self.print_to_log_file(", ".join(f"{name} {mean:.4f}" for name, mean in terms.items() if not np.isnan(mean)))

    def validation_step(self, batch: dict[str, Any]) -> dict[str, Tensor]:
        ready = unpacked(batch, self.device)
        with self.kit.hardware.autocast():
            outputs = self.network(ready.images)
        outputs = outputs if self.enable_deep_supervision else [outputs]
        return {"loss": self.loss(outputs, [ready.target])[0], "counts": overlap_counts(outputs[0], ready.target)}

    def on_validation_epoch_end(self, val_outputs: list[dict[str, Tensor]]) -> None:
        counts = over_ranks(torch.stack([step["counts"] for step in val_outputs]).sum(0))
        hits, false_alarms, misses = counts.cpu().double()
        dice = 2 * hits / (2 * hits + false_alarms + misses)
        mean = float(dice.nanmean())
        if np.isnan(mean):
            # Nothing to score was in view. A NaN would stay in the moving average, and freeze checkpoint_best.
            mean = (self.logger.get_value("ema_fg_dice", None) or [0.0])[-1]
        losses = torch.stack([step["loss"] for step in val_outputs])
        total, count = over_ranks(torch.stack([losses.sum(), losses.new_tensor(len(losses))])).tolist()
        self.logger.log("mean_fg_dice", mean, self.current_epoch)
        self.logger.log("dice_per_class_or_region", dice.tolist(), self.current_epoch)
        self.logger.log("val_losses", total / count, self.current_epoch)

    def on_epoch_end(self) -> None:
        if not self.run.fold.validation:
            self._best_ema = None  # With nothing to score, the latest weights are the best guess.
        super().on_epoch_end()
        starts, ends = (self.logger.get_value(f"epoch_{edge}_timestamps", None) for edge in ("start", "end"))
        self.print_to_log_file(training_log.time_left(starts, ends, self.num_epochs))
        if self.local_rank == 0 and self.draws:
            curves = {name: self.logger.get_value(_LOG_PREFIX + name, None) for name in self.kit.measured}
            progress_plots.plot_terms(curves, Path(self.output_folder) / "progress_terms.png")

    def on_train_end(self) -> None:
        super().on_train_end()
        if self.is_ddp:
            distributed.barrier()  # With --val_best, the other ranks go on to read what the first one wrote.

    def save_checkpoint(self, filename: str) -> None:
        if self.local_rank != 0 or self.disable_checkpointing:
            return
        stock = {
            "network_weights": self._bare_network().state_dict(),
            "optimizer_state": self.optimizer.state_dict(),
            "grad_scaler_state": self.grad_scaler.state_dict() if self.grad_scaler else None,
            "logging": self.logger.get_checkpoint(),
            "_best_ema": self._best_ema,
            "current_epoch": self.current_epoch + 1,
            "init_args": self.my_init_kwargs,
            "trainer_name": type(self).__name__,
            "inference_allowed_mirroring_axes": self.inference_allowed_mirroring_axes,
        }
        checkpoints.write(stock, Path(filename), self.run, self.kit, self._inherited)

    def load_checkpoint(self, filename_or_checkpoint: str) -> None:
        checkpoint = torch.load(filename_or_checkpoint, map_location="cpu", weights_only=False)
        with without_traceback():
            if not self.was_initialized:
                self._follow(checkpoints.continued(self.run, checkpoint, self.configuration_manager))
                self.initialize()
            checkpoints.restore(checkpoint, self.run, self.kit)
        super().load_checkpoint(str(filename_or_checkpoint))
        self._resumed, self._inherited = True, checkpoints.lineage_of(checkpoint)[:-1]

    def perform_actual_validation(self, save_probabilities: bool = False) -> None:
        self.set_deep_supervision_enabled(False)
        # The bare network: ranks predict different numbers of cases, which DDP's wrapper does not allow for.
        with without_traceback(), guarding(Path(self.output_folder), first_rank=self.local_rank == 0):
            summary = validate(self, self._bare_network().eval(), self.run, save_probabilities)
        self.set_deep_supervision_enabled(self.enable_deep_supervision)
        if summary is None:
            self.print_to_log_file("Validation complete. This process had nothing to score.")
            return
        for name, (label, scores) in zip(self.run.scheme.structures, summary["mean"].items(), strict=True):
            self.logger.log_summary(f"final_val/class_{label}_dice", scores["Dice"])
            self.print_to_log_file(f"{name}:", "not validated" if np.isnan(scores["Dice"]) else scores["Dice"])
        self.logger.log_summary("final_val/foreground_dice", summary["foreground_mean"]["Dice"])
        self._log_doubt()
        self.print_to_log_file("Validation complete")
        self.print_to_log_file("Mean Validation Dice: ", summary["foreground_mean"]["Dice"])
