"""Peak memory of `predict`, `complete`, `report` and an ensemble with many structures: python -m benchmarks.memory.

Each may take 4 GB beside the network's own, with 117 structures on 256 x 256 x 200. The exit status is 1 if one takes
more. No model is trained: a voxel's brightness is its label, and the network rounds it.
"""

import argparse
import os
import resource
import shutil
import sys
import tempfile
import time
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK as sitk
import torch
from numpy.typing import NDArray

import nnunet_ramp
from benchmarks.evaluation import in_fresh_process
from nnunet_ramp.annotation.table import without_case_names
from nnunet_ramp.atomic import write_json
from nnunet_ramp.evaluation.nnunet_summary import write_summary
from nnunet_ramp.storage.folders import ROOTS

STRUCTURES, SHAPE, PATCH = 117, (200, 256, 256), 128
MOST_GIGABYTES = 4
SHARPNESS = 8
WORKS = ("complete", "report", "find-best", "predict")


class Rounding(torch.nn.Module):
    def __init__(self, input_channels: int, num_classes: int, **_: Any) -> None:
        super().__init__()
        self.values = torch.arange(num_classes).view(1, -1, 1, 1, 1)

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        return (image - self.values).abs_().mul_(-SHARPNESS)


def write_dataset(shape: tuple[int, ...]) -> NDArray[np.uint8]:
    """One fully labelled case, and one that lacks half of the structures. Returns the former's labels."""
    rng, names = np.random.default_rng(0), [f"box{value}" for value in range(1, STRUCTURES + 1)]
    labels, step = np.zeros(shape, np.uint8), np.array(shape) // 5
    for value, place in zip(range(1, STRUCTURES + 1), np.ndindex(5, 5, 5), strict=False):
        labels[tuple(slice(at * side + 1, (at + 1) * side - 1) for at, side in zip(place, step, strict=True))] = value
    folder = Path(os.environ[ROOTS[0]], "Dataset001_Boxes")
    cases = {"whole": names, "part": names[: STRUCTURES // 2]}
    for case, annotated in cases.items():
        image = labels + rng.uniform(-0.25, 0.25, shape).astype(np.float32)
        for name, voxels in (
            (f"imagesTr/{case}_0000", image),
            (f"labelsTr/{case}", labels * (labels <= len(annotated))),
        ):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            sitk.WriteImage(sitk.GetImageFromArray(voxels), folder / f"{name}.nii")
    table = {"format": 1, "cases": {case: {"source": case, "annotated": known} for case, known in cases.items()}}
    numbers = {name: value for value, name in enumerate(["background", *names])}
    content = {"channel_names": {"0": "nonorm"}, "labels": numbers, "file_ending": ".nii", "ramp": table}
    write_json(folder / "dataset.json", content | {"overwrite_image_reader_writer": "SimpleITKIO"})
    return labels


def write_model(name: str, patch: int) -> Path:
    """Fold 0 of a model that has validated the fully labelled case. Returns the folder of that prediction."""
    dataset = nnunet_ramp.OpenDataset.find(1)
    resampling = {"order": 1, "order_z": 0, "force_separate_z": None, "is_seg": False}
    configuration = {
        "patch_size": [patch] * 3,
        "spacing": [1, 1, 1],
        "preprocessor_name": "DefaultPreprocessor",
        "normalization_schemes": ["NoNormalization"],
        "use_mask_for_norm": [False],
        "architecture": {
            "network_class_name": "benchmarks.memory.Rounding",
            "arch_kwargs": {},
            "_kw_requires_import": [],
        },
    }
    for kind in ("data", "seg", "probabilities"):
        configuration[f"resampling_fn_{kind}"] = "resample_data_or_seg_to_shape"
        configuration[f"resampling_fn_{kind}_kwargs"] = resampling
    plans = {
        "dataset_name": dataset.dataset.name,
        "plans_name": "plans",
        "image_reader_writer": "SimpleITKIO",
        "transpose_forward": [0, 1, 2],
        "transpose_backward": [0, 1, 2],
        "label_manager": "LabelManager",
        "foreground_intensity_properties_per_channel": {"0": {}},
        "configurations": {name: configuration},
    }
    model = dataset.dataset.model_folder("nnUNetTrainerRAMP", "plans", name)
    (validation := model / "fold_0/validation").mkdir(parents=True)
    described = without_case_names(dataset.dataset_json)
    write_json(model / "plans.json", plans)
    write_json(model / "dataset.json", described)
    log = {"dice_per_class_or_region": [[1] * STRUCTURES], "train_losses": [0], "val_losses": [0]}
    checkpoint = {"network_weights": {}, "trainer_name": "nnUNetTrainer", "logging": log}
    torch.save(checkpoint, model / "fold_0/checkpoint_final.pth")
    os.link(dataset.files["whole"].label, prediction := validation / "whole.nii")
    write_summary({"whole": prediction}, dataset.label_files, dataset.table, described, validation / "summary.json")
    return validation


def write_probabilities(labels: NDArray[np.uint8], folders: list[Path]) -> None:
    """As `--npz` would, but one output at a time."""
    first, *others = (folder / "whole.npz" for folder in folders)
    header = {"descr": "<f4", "fortran_order": False, "shape": (STRUCTURES + 1, *labels.shape)}
    with (
        zipfile.ZipFile(first, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open("probabilities.npy", "w", force_zip64=True) as file,
    ):
        np.lib.format.write_array_header_1_0(file, header)
        for value in range(STRUCTURES + 1):
            file.write((labels == value).astype("<f4").tobytes())
    for path in others:
        os.link(first, path)
    for folder in folders:
        (folder / "whole.pkl").touch()


def cost_of(work: str, patch: int) -> tuple[float, float]:
    """The gigabytes at the process's peak, and the work's seconds of CPU."""
    import nnunet_ramp.prediction.predictor

    start = time.process_time()
    if work == "network":
        Rounding(1, STRUCTURES + 1)(torch.zeros(1, 1, patch, patch, patch))
    elif work == "complete":
        if not all(each.voxels for each in nnunet_ramp.complete(1, 2, "a", device="cpu").review[0].filled):
            raise RuntimeError("A structure was not filled in.")
    elif work == "predict":  # With a second fold, whose output is added to the first's.
        dataset = nnunet_ramp.OpenDataset.find(1)
        model = dataset.dataset.model_folder("nnUNetTrainerRAMP", "plans", "b")
        shutil.copytree(model / "fold_0", model / "fold_1", ignore=shutil.ignore_patterns("validation"))
        output = dataset.folder.with_name("predictions")
        (review,) = nnunet_ramp.predict(
            1, dataset.files["whole"].images, output, "b", folds=[0, 1], device="cpu"
        ).review
        if not all(mask.size for mask in review.masks):
            raise RuntimeError("A structure was not predicted.")
    elif work == "report":
        (section,) = nnunet_ramp.write_report(1, configuration="a", examples=1).sections
        if not (section.examples and all(example.has_uncertainty for example in section.examples)):
            raise RuntimeError("The report shows no uncertainty.")
    elif [each.dice.mean for each in nnunet_ramp.find_best(1).candidates] != [1, 1, 1]:
        raise RuntimeError("The two models and their ensemble should be perfect.")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return peak / 1e9, time.process_time() - start


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="a quarter of each side, to try the benchmark itself")
    parser.add_argument("--only", choices=WORKS, help="measure just this")
    options = parser.parse_args()
    factor = 4 if options.small else 1
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update({variable: os.path.join(scratch, variable) for variable in ROOTS}, CUDA_VISIBLE_DEVICES="")
        labels = write_dataset(tuple(side // factor for side in SHAPE))
        validations = [write_model(name, PATCH // factor) for name in "ab"]
        network, _ = in_fresh_process(cost_of, "network", PATCH // factor)
        print(f"Python, torch and the network on one patch: {network:.2f} GB", flush=True)
        worst = 0.0
        for work in [options.only] if options.only else WORKS:
            if work == "find-best":  # Only now, or the report would read them and not predict.
                write_probabilities(labels, validations)
            peak, seconds = in_fresh_process(cost_of, work, PATCH // factor)
            beside = peak if work == "find-best" else peak - network
            print(f"{work}: {peak:.2f} GB, {beside:.2f} GB beside any network, {seconds:.0f} s of CPU", flush=True)
            worst = max(worst, beside)
    return int(worst > MOST_GIGABYTES)


if __name__ == "__main__":
    sys.exit(main())
