"""Made-up datasets for the speed benchmarks, with more structures or larger volumes than the public ones have."""

from pathlib import Path

import numpy as np
import SimpleITK as sitk

from benchmarks import datasets
from nnunet_ramp.conversion.convert import convert


def build_slabs(folder: Path, dataset_id: int, structures: int, shape: tuple[int, ...], cases: int = 60) -> None:
    """Noise images, which share out the structures among them. Those are slabs. Converted and planned."""
    names = [f"slab{number}" for number in range(structures)]
    random = np.random.default_rng(0)
    slabs = np.arange(np.prod(shape)).reshape(shape) * (structures + 1) // np.prod(shape)
    kinds = min(cases, structures)
    for case in range(cases):
        (folder / str(case)).mkdir(parents=True, exist_ok=True)
        masks = {names[number]: np.uint8(slabs == number) for number in range(case % kinds, structures, kinds)}
        for name, values in {"image": random.normal(size=shape).astype(np.float32), **masks}.items():
            sitk.WriteImage(sitk.GetImageFromArray(np.asarray(values)), folder / str(case) / f"{name}.mha")
    made = {"images": folder / "{case}/image.mha", "masks": folder / "{case}/{structure}.mha"}
    convert(
        {"name": "Slabs", "channels": "MR", "structures": names, "sources": {"made": made}}, dataset_id, overwrite=True
    )
    datasets.plan(dataset_id, "2d" if len(shape) == 2 else "3d_fullres")
