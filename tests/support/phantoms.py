"""Tiny raw nnU-Net datasets, written without our converter."""

import json
import os
from pathlib import Path

import numpy as np
import SimpleITK as sitk

STRUCTURES = ("left_ball", "right_ball", "bar")
ONE_EACH = [(name,) for name in STRUCTURES] * 3


def phantom(rng, shape=(32, 32)):
    """An image with two equally bright balls and a dark bar, and its full label map."""
    grid = np.stack(np.meshgrid(*[np.linspace(-1, 1, size) for size in shape], indexing="ij"))
    grid = grid + rng.uniform(-0.08, 0.08, (len(shape),) + (1,) * len(shape))
    depth = grid[0] if len(shape) == 3 else 0
    labels = np.zeros(shape, np.uint8)
    for value, side in ((1, 0.5), (2, -0.5)):
        labels[(grid[-1] - side) ** 2 + (grid[-2] + 0.3) ** 2 + (depth / 2) ** 2 < 0.33**2] = value
    labels[(abs(grid[-2] - 0.5) < 0.18) & (abs(grid[-1]) < 0.6) & (abs(depth) < 0.6)] = 3
    image = np.array([100, 200, 200, 30])[labels] + rng.normal(0, 6, shape)
    return image.clip(1, 255).astype(np.uint8), labels


def write_image(path, array, spacing=None):
    image = sitk.GetImageFromArray(array)
    if spacing is not None:
        image.SetSpacing(spacing[::-1])
    path.parent.mkdir(parents=True, exist_ok=True)
    sitk.WriteImage(image, path)


def write_dataset(dataset_id, annotated=ONE_EACH, shape=(32, 32), *, table=True, channels=1, spacing=None, seed=0):
    """One case per entry of `annotated`, with the full labels in `labelsFull`. Returns the raw folder."""
    rng = np.random.default_rng(seed)
    folder = Path(os.environ["nnUNet_raw"]) / f"Dataset{dataset_id:03d}_Phantom"
    ending = ".png" if len(shape) == 2 else ".nii.gz"
    cases = {}
    for number, names in enumerate(annotated):
        case = f"case_{number:03d}"
        image, labels = phantom(rng, shape)
        kept = np.isin(labels, [STRUCTURES.index(name) + 1 for name in names])
        for channel in range(channels):
            write_image(folder / "imagesTr" / f"{case}_{channel:04d}{ending}", image // (channel + 1) + 1, spacing)
        write_image(folder / "labelsTr" / f"{case}{ending}", labels * kept, spacing)
        write_image(folder / "labelsFull" / f"{case}{ending}", labels, spacing)
        cases[case] = {"source": "_".join(names) or "archive", "annotated": list(names)}
    content = {
        "channel_names": {str(channel): f"MR{channel}" for channel in range(channels)},
        "labels": {name: value for value, name in enumerate(("background", *STRUCTURES))},
        "numTraining": len(cases),
        "file_ending": ending,
    }
    if table:
        content["ramp"] = {"format": 1, "cases": cases}
    (folder / "dataset.json").write_text(json.dumps(content))
    return folder


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))
