"""Synthetic scans whose structures differ in shape only: neither brightness nor place tells them apart."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy import ndimage

STRUCTURES = ("disc", "ring", "bar")
SIDE = 48
HOSPITALS = {"north": "disc", "east": "ring", "south": "bar"}
"""The one structure that each source outlines."""


def phantom(rng: np.random.Generator) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    """An image and its full label map. The three shapes take the corners of a randomly turned triangle."""
    y, x = np.meshgrid(*[np.linspace(-1, 1, SIDE)] * 2, indexing="ij")
    labels = np.zeros((SIDE, SIDE), np.uint8)
    turn = rng.uniform(0, 2 * np.pi)
    for value, corner in enumerate(rng.permutation(len(STRUCTURES)), start=1):
        angle, tilt, scale = turn + corner * 2 * np.pi / 3, rng.uniform(0, np.pi), rng.uniform(0.9, 1.1)
        right, down = (x - 0.52 * np.cos(angle)) / scale, (y - 0.52 * np.sin(angle)) / scale
        along, across = right * np.cos(tilt) + down * np.sin(tilt), down * np.cos(tilt) - right * np.sin(tilt)
        radius = np.hypot(along, across)
        shapes = (radius < 0.26, (radius > 0.18) & (radius < 0.34), (abs(along) < 0.36) & (abs(across) < 0.11))
        labels[shapes[value - 1]] = value
    shading = ndimage.gaussian_filter(rng.normal(0, 150, labels.shape), 5)
    image = 80 + 80 * ndimage.gaussian_filter((labels > 0).astype(float), 0.6) + shading
    return (image + rng.normal(0, 10, labels.shape)).clip(1, 255).astype(np.uint8), labels


def write_phantoms(folder: Path, per_hospital: int, tests: int) -> Path:
    """Three hospitals' images and masks, and new scans with their truth. Returns the sources file."""
    rng = np.random.default_rng(0)
    lines = ['name = "Demo"', 'channels = ["X-ray"]', f"structures = {list(STRUCTURES)}".replace("'", '"')]
    for hospital, structure in HOSPITALS.items():
        for number in range(1, per_hospital + 1):
            image, labels = phantom(rng)
            _save(folder / hospital / f"{number:02d}_image.png", image)
            mask = labels == STRUCTURES.index(structure) + 1
            _save(folder / hospital / f"{number:02d}_{structure}.png", mask.astype(np.uint8) * 255)
        lines += [
            f"\n[sources.{hospital}]",
            f'images = "{hospital}/{{case}}_image.png"',
            f'masks = {{ {structure} = "{hospital}/{{case}}_{structure}.png" }}',
        ]
    for number in range(1, tests + 1):
        image, labels = phantom(rng)
        _save(folder / "new_scans" / f"new_{number:02d}.png", image)
        _save(folder / "new_truth" / f"new_{number:02d}.png", labels)
    (folder / "sources.toml").write_text("\n".join(lines) + "\n", encoding="utf-8")
    return folder / "sources.toml"


def _save(path: Path, array: NDArray[np.uint8]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(array).save(path)
