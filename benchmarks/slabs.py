"""Made-up datasets for the speed benchmarks, with more structures or larger volumes than the public ones have."""

from pathlib import Path

import numpy as np
import SimpleITK as sitk

from benchmarks import datasets
from nnunet_ramp.conversion.convert import convert


def build_slabs(folder: Path, dataset_id: int, structures: int, shape: tuple[int, ...], cases: int = 60) -> None:
    """Noise images, each labelled for one of the structures, which are slabs. Converted and planned."""
    names = [f"slab{number}" for number in range(structures)]
    random = np.random.default_rng(0)
    for case in range(cases):
        (folder / str(case)).mkdir(parents=True, exist_ok=True)
        mask = np.zeros(shape, np.uint8)
        mask[8:-8, 2 * (case % structures) : 2 * (case % structures) + 4] = 1
        for name, values in (("image", random.normal(size=shape).astype(np.float32)), (names[case % structures], mask)):
            sitk.WriteImage(sitk.GetImageFromArray(values), folder / str(case) / f"{name}.mha")
    made = {"images": folder / "{case}/image.mha", "masks": folder / "{case}/{structure}.mha"}
    convert(
        {"name": "Slabs", "channels": "MR", "structures": names, "sources": {"made": made}}, dataset_id, overwrite=True
    )
    datasets.plan(dataset_id, "2d" if len(shape) == 2 else "3d_fullres")
