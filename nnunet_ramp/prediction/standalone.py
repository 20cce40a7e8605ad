"""Predict with this model: python predict.py INPUT_FOLDER OUTPUT_FOLDER

It needs only nnU-Net. Each scan is checked, turned and scaled as the training scans were, and its mask is written on
the scan's own grid. Scans are NIfTI, NRRD, MHA, PNG, TIFF, BMP or JPEG files; the channels of one end in _0000, _0001.
"""

# Every export holds this file as predict.py, with a copy of the modules of ours that it imports.
import argparse
import json
import pickle
import re
import sys
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from nnunet_ramp.errors import Faults, RampError, blaming
from nnunet_ramp.imaging.formats import itk, nifti, pictures, tiff
from nnunet_ramp.imaging.formats.displayed import as_displayed, split_colours
from nnunet_ramp.imaging.grid import Grid
from nnunet_ramp.imaging.names import ENDING, is_clutter
from nnunet_ramp.imaging.orientation import (
    Axes,
    closest_axes,
    coded_direction,
    flat_axes,
    is_sheared,
    matching_axes,
    network_spacing,
    plane_axes,
    reoriented_axes,
    squared,
)
from nnunet_ramp.imaging.plausibility import ExpectedChannel, Intensities, grid_fault, intensity_fault
from nnunet_ramp.imaging.resampling import scaled_image, scaled_labels
from nnunet_ramp.imaging.verification import verify_written

_READERS = {".nii": nifti, ".gz": nifti, ".tif": tiff, ".tiff": tiff, **dict.fromkeys(itk.READERS, itk)}


class ExportedModel:
    def __init__(self, folder: Path, options: argparse.Namespace) -> None:
        import torch
        from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor

        self.settings, self.options = json.loads((folder / "predict.json").read_bytes()), options
        self.reading = self.settings["reading"] | ({"size": options.size, "sides": None} if options.size else {})
        if options.size and not self.settings["reading"]["sides"]:
            raise RampError("--size is for a 2D model with no size or spacing of its own. Leave it out.")
        if self.settings["lacks_orientation"] != bool(options.orientation):
            raise RampError("Give --orientation, such as RAS, if and only if the model's printed command has it.")
        if options.orientation:
            self.reading["stack_axes"] = coded_direction(options.orientation)
        self.channels = [ExpectedChannel(**own) for own in self.settings["profile"]["channels"]]
        steps = folder / "postprocessing.pkl"
        self.steps = list(zip(*pickle.loads(steps.read_bytes()), strict=True)) if steps.is_file() else []
        device = torch.device(options.device or ("cuda" if torch.cuda.is_available() else "cpu"))
        self.predictors = {}
        for name in {name for stages in self.settings["models"] for name in stages}:
            predictor = nnUNetPredictor(perform_everything_on_device=device.type == "cuda", device=device)
            predictor.initialize_from_trained_model_folder(str(folder.with_name(name)), self.settings["folds"])
            self.predictors[name] = predictor

    def predict(self, paths: list[Path], stem: Path) -> None:
        channels, file_grid = self._read(paths)
        flat, size = flat_axes(file_grid), self.reading["size"]
        grid = flat.of_grid(file_grid)
        sides = None if self.options.any_size else self.reading["sides"]
        by_spacing, usual = self.settings["by_spacing"], self.settings["profile"]["spacing"]
        if fault := grid_fault(grid, self.reading["dimensions"] == 2, by_spacing, sides, usual):
            raise RampError(f"{paths[0]} {fault}.")
        found = intensity_fault(self.channels, [Intensities.measure(own) for own in channels])
        if found and not self.options.any_intensity:
            raise RampError(f"{paths[found[0] % len(paths)]} {found[1]}. If you are sure of it, pass --any-intensity.")
        turn = self._turn(grid)
        turned = turn.of_grid(grid)
        image = np.array([scaled_image(turn.of_array(flat.of_array(own)), size) for own in channels], np.float32)
        labels = self._labels(image, network_spacing(turned, by_spacing))
        labels = scaled_labels(labels, turned.shape[1:]) if size else labels
        _write(stem, flat.inverse().of_array(turn.inverse().of_array(labels)), file_grid)

    def _read(self, paths: list[Path]) -> tuple[list[NDArray[Any]], Grid]:
        names = [own.name for own in self.channels]
        if len(paths) not in (1, len(names)):
            raise RampError(f"{paths[0]} is one of {len(paths)} files of a scan, and the model takes {names}.")
        channels: list[NDArray[Any]] = []
        grids = []
        for path in paths:
            with blaming(path):
                reader = _READERS.get(path.suffix.lower(), pictures)
                header = reader.read_header(path)
                grids.append(header.grid)
                placed = header.grid.has_a_place and grids[0].has_a_place
                axes = matching_axes(header.grid, grids[0]) if placed else Axes()
                if header.time_points * header.channels > 1 or is_sheared(header.grid):
                    raise RampError("is 4D or has sheared axes. Split or resample it, or use `nnunet-ramp predict`.")
                if axes is None or axes.of_grid(header.grid).shape != grids[0].shape:
                    raise RampError("is not on the first channel's grid. Resample it, or use `nnunet-ramp predict`.")
                voxels = as_displayed(reader.read(path), set())
                channels += map(axes.of_array, split_colours(voxels, names if len(paths) == 1 else names[:1]))
        return channels, grids[0]

    def _turn(self, grid: Grid) -> Axes:
        if grid.is_2d:
            typical = self.reading["plane_axes"]
            return plane_axes(grid, typical) if grid.has_a_place and typical is not None else Axes()
        if self.settings["reorients"] or not self.reading["stack_axes"]:
            return reoriented_axes(squared(grid), self.settings["reader"])
        return closest_axes(grid, np.reshape(self.reading["stack_axes"], (3, 3)), self.reading["slice_axis"])

    def _labels(self, image: NDArray[np.float32], spacing: list[float]) -> NDArray[Any]:
        models = self.settings["models"]
        if len(models) == 1:
            labels = self._cascade(models[0], image, spacing, False)
        else:
            mean = sum(self._cascade(stages, image, spacing, True)[1] for stages in models) / len(models)
            labels = self.predictors[models[0][-1]].label_manager.convert_probabilities_to_segmentation(mean)
        for step, arguments in self.steps:
            labels = step(labels, **arguments)
        return np.asarray(labels).astype(np.min_scalar_type(int(np.max(labels))))

    def _cascade(self, stages: list[str], image: NDArray[np.float32], spacing: list[float], averaged: bool) -> Any:
        """The last stage's labels, and with them its probabilities if they are to be `averaged`."""
        earlier = self._cascade(stages[:-1], image, spacing, False)[None].astype(np.int16) if stages[1:] else None
        return self.predictors[stages[-1]].predict_single_npy_array(
            image, {"spacing": spacing}, earlier, None, averaged
        )


def _write(stem: Path, labels: NDArray[Any], grid: Grid) -> None:
    path = stem.with_name(stem.name + (".nii.gz" if grid.located else ".png"))
    if grid.located:
        nifti.write(path, labels, squared(grid))
    else:
        Image.fromarray(labels[0]).save(path)
    verify_written(path, labels, lambda written: (nifti if grid.located else pictures).read(written).voxels)


def _scans(folder: Path) -> dict[str, list[Path]]:
    scans: dict[str, list[Path]] = {}
    for path in sorted(folder.iterdir()) if folder.is_dir() else [folder]:
        if (ending := ENDING.search(path.name)) and not is_clutter(path.name) and not ending[1]:
            scans.setdefault(re.sub(r"_000\d$", "", path.name[: ending.start()]), []).append(path)
    if not scans or any(path.suffix.lower() in (".dcm", ".ima") for paths in scans.values() for path in paths):
        raise RampError(f"{folder} holds DICOM files or no scans. For DICOM, use `nnunet-ramp predict`.")
    return scans


def main(folder: Path, arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("input", type=Path, help="A folder of scans, or one scan.")
    parser.add_argument("output", type=Path, help="A new or empty folder.")
    parser.add_argument("-device", "--device", choices=("cuda", "cpu", "mps"), help="Default: cuda if there is one.")
    parser.add_argument("--size", type=int, nargs=2, metavar=("ROWS", "COLUMNS"), help="Scale 2D images to this size.")
    parser.add_argument("--any-size", action="store_true", help="Accept 2D images far from the training size.")
    parser.add_argument("--any-intensity", action="store_true", help="Accept intensities unlike the training scans'.")
    parser.add_argument("--orientation", metavar="CODE", help="How the training volumes were stored, such as RAS.")
    options, faults = parser.parse_args(arguments), Faults()
    with faults.gathering():
        if options.output.is_file() or any(options.output.glob("[!.]*")):
            raise RampError(f"{options.output} is not an empty folder. Name a new one.")
        scans, model = _scans(options.input), ExportedModel(folder, options)
        options.output.mkdir(parents=True, exist_ok=True)
        for case, paths in scans.items():
            with faults.gathering():
                model.predict(paths, options.output / case)
    for fault in faults:
        print(f"Error: {fault}", file=sys.stderr)
    return 2 if faults else 0


if __name__ == "__main__":
    sys.exit(main(Path(__file__).resolve().parent, sys.argv[1:]))
