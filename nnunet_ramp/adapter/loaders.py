"""Our loaders, set up from a trainer's own patch sizes, augmentation and number of workers."""

from collections.abc import Sequence
from typing import Any

from batchgenerators.dataloading.nondet_multi_threaded_augmenter import NonDetMultiThreadedAugmenter
from batchgenerators.dataloading.single_threaded_augmenter import SingleThreadedAugmenter
from nnunetv2.training.dataloading.data_loader import nnUNetDataLoader

from nnunet_ramp.adapter.preflight import Run
from nnunet_ramp.training.data.augmentation import Augmentation
from nnunet_ramp.training.data.loader import TrainingLoader, ValidationLoader
from nnunet_ramp.training.data.patches import PatchCutter


def build_loaders(trainer: Any, run: Run) -> tuple[TrainingLoader, ValidationLoader]:
    configuration = trainer.configuration_manager
    rotation, in_plane, roomy_shape, mirror_axes = trainer.configure_rotation_dummyDA_mirroring_and_inital_patch_size()
    # Regions and deep supervision are left out here: the target takes care of both, on the device.
    cascade = {"is_cascaded": trainer.is_cascaded, "foreground_labels": trainer.label_manager.foreground_labels}
    training_steps = trainer.get_training_transforms(
        configuration.patch_size, rotation, None, mirror_axes, in_plane, configuration.use_mask_for_norm, **cascade
    )

    def parts(keys: Sequence[str], augmentation: Augmentation) -> tuple[Any, ...]:
        files = trainer.dataset_class(
            trainer.preprocessed_dataset_folder, list(keys), trainer.folder_with_segs_from_previous_stage
        )
        stock = nnUNetDataLoader(
            files,
            trainer.batch_size,
            augmentation.roomy_shape,
            configuration.patch_size,
            trainer.label_manager,
            trainer.oversample_foreground_percent,
        )
        foreground = [stock.get_do_oversample(place) for place in range(trainer.batch_size)]
        return PatchCutter(stock, augmentation, run.scheme), [run.cases[key] for key in keys], run.scheme, foreground

    plain = Augmentation(trainer.get_validation_transforms(None, **cascade), configuration.patch_size)
    training = parts(run.fold.training, Augmentation(training_steps, roomy_shape, run.recipe.rotation_limit))
    # Where every label is model-labelled there is nothing to score, but nnU-Net's loop still asks for batches.
    validation = parts(run.fold.validation or run.fold.training, plain)
    return TrainingLoader(*training, recipe=run.recipe), ValidationLoader(*validation)  # type: ignore[misc]


def in_workers(loader: Any, workers: int, pin_memory: bool) -> Any:
    if workers == 0:
        return SingleThreadedAugmenter(loader, None)
    augmenter = NonDetMultiThreadedAugmenter(loader, None, workers, max(6, workers // 2), None, pin_memory, 0.002)
    next(augmenter)  # Starts the workers.
    return augmenter
