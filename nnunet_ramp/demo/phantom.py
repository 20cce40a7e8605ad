"""Synthetic scans whose structures differ in shape only: neither brightness nor place tells them apart."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from pydicom import uid
from scipy import ndimage

from nnunet_ramp.imaging.dicom.outline_files import item, save
from nnunet_ramp.imaging.grid import UPRIGHT, Grid
from nnunet_ramp.imaging.layout import write_file

STRUCTURES = ("disc", "ring", "bar")
SLICES, SIDE = 4, 48
PIXEL, GAP = 2.0, 8.0
"""Millimetres."""
HOSPITALS = {"north": "disc", "east": "ring", "south": "bar"}
"""The one structure that each source outlines."""


def phantom(rng: np.random.Generator) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    """A volume and its full label map. The three shapes take the corners of a triangle that twists along the slices."""
    y, x = np.meshgrid(*[np.linspace(-1, 1, SIDE)] * 2, indexing="ij")
    labels = np.zeros((SLICES, SIDE, SIDE), np.uint8)
    turn = rng.uniform(0, 2 * np.pi) + 0.1 * np.arange(SLICES)[:, None, None]
    for value, corner in enumerate(rng.permutation(len(STRUCTURES)), start=1):
        angle, tilt, scale = turn + corner * 2 * np.pi / 3, rng.uniform(0, np.pi), rng.uniform(0.9, 1.1)
        right, down = (x - 0.52 * np.cos(angle)) / scale, (y - 0.52 * np.sin(angle)) / scale
        along, across = right * np.cos(tilt) + down * np.sin(tilt), down * np.cos(tilt) - right * np.sin(tilt)
        radius = np.hypot(along, across)
        shapes = (radius < 0.26, (radius > 0.18) & (radius < 0.34), (abs(along) < 0.36) & (abs(across) < 0.11))
        labels[shapes[value - 1]] = value
    shading = ndimage.gaussian_filter(rng.normal(0, 150, labels.shape), (0, 5, 5))
    image = 80 + 80 * ndimage.gaussian_filter((labels > 0).astype(float), (0, 0.6, 0.6)) + shading
    return (image + rng.normal(0, 10, labels.shape)).clip(1, 255).astype(np.uint8), labels


def write_phantoms(folder: Path, per_hospital: int, tests: int) -> Path:
    """Three hospitals' images and masks, new scans with their truth, and a DICOM export. Returns the sources file."""
    rng = np.random.default_rng(0)
    lines = ['name = "Demo"', 'channels = ["MR"]', f"structures = {list(STRUCTURES)}".replace("'", '"')]
    for hospital, structure in HOSPITALS.items():
        for number in range(1, per_hospital + 1):
            image, labels = phantom(rng)
            _save(folder / hospital / f"{number:02d}_image.nii.gz", image)
            mask = labels == STRUCTURES.index(structure) + 1
            _save(folder / hospital / f"{number:02d}_{structure}.nii.gz", mask.astype(np.uint8))
        lines += [
            f"\n[sources.{hospital}]",
            f'images = "{hospital}/{{case}}_image.nii.gz"',
            f'masks = {{ {structure} = "{hospital}/{{case}}_{structure}.nii.gz" }}',
        ]
    for number in range(1, tests + 1):
        image, labels = phantom(rng)
        _save(folder / "new_scans" / f"new_{number:02d}.nii.gz", image)
        _save(folder / "new_truth" / f"new_{number:02d}.nii.gz", labels)
        if number == 1:
            _save_series(folder / "dicom_export", image)
    (folder / "sources.toml").write_text("\n".join(lines) + "\n", encoding="utf-8")
    return folder / "sources.toml"


def _save(path: Path, voxels: NDArray[np.uint8]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_file(path, voxels, Grid(voxels.shape, UPRIGHT * [GAP, PIXEL, PIXEL, 1], located=True))


def _save_series(folder: Path, voxels: NDArray[np.uint8]) -> None:
    folder.mkdir()
    shared = {f"{kind}UID": uid.generate_uid() for kind in ("StudyInstance", "SeriesInstance", "FrameOfReference")}
    shared |= {"SOPClassUID": uid.MRImageStorage}
    for index, plane in enumerate(voxels):
        content = item(Modality="MR", PatientName="Phantom^Demo", PatientID="DEMO", InstanceNumber=index + 1, **shared)
        content.ImagePositionPatient, content.ImageOrientationPatient = [0, 0, GAP * index], [1, 0, 0, 0, 1, 0]
        content.PixelSpacing, content.SliceThickness = [PIXEL, PIXEL], GAP
        content.set_pixel_data(plane.astype(np.uint16), "MONOCHROME2", 16)
        save(content, folder / f"IM{index + 1}", uid.ExplicitVRLittleEndian)
