"""Users' files, written with other code than ours, and the converted dataset as other code reads it."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk
from PIL import Image
from scipy.spatial.transform import Rotation

from nnunet_ramp.conversion.convert import convert
from nnunet_ramp.errors import RampError

SHAPE = (8, 20, 24)
SPACING = (0.8, 1.1, 3.0)
ORIGIN = (-12.0, 30.5, 101.0)


def box(*sides, shape=SHAPE):
    mask = np.zeros(shape, np.uint8)
    mask[tuple(slice(*side) for side in sides)] = 1
    return mask


HEART = box((1, 4), (2, 9), (3, 12)) | box((1, 2), (9, 11), (3, 5))
LUNG = box((3, 7), (12, 18), (14, 22))
FLAT_HEART, FLAT_LUNG = HEART[1], LUNG[3]


def noise(seed=0, shape=SHAPE, dtype=np.int16):
    return np.random.default_rng(seed).integers(1, 100, shape).astype(dtype)


def tilted(degrees, axes="x"):
    return Rotation.from_euler(axes, degrees, degrees=True).as_matrix()


def volume(array, direction=None, spacing=SPACING, origin=ORIGIN):
    image = sitk.GetImageFromArray(array)
    image.SetSpacing(spacing)
    image.SetOrigin(origin)
    if direction is not None:
        image.SetDirection(np.ravel(direction).tolist())
    return image


def save(path, content, **options):
    """An array becomes a picture or a volume, as the ending says."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, np.ndarray):
        is_picture = path.suffix.lower() in (".png", ".gif", ".tif", ".bmp", ".jpg")
        content = Image.fromarray(content) if is_picture else volume(content)
    if isinstance(content, sitk.Image):
        sitk.WriteImage(content, path)
    else:
        content.save(path, **options)
    return path


def write_sources(body, structures=("heart",), top="", channels=("image",)):
    """`body` continues source `a`."""
    text = f'name = "Test"\nchannels = {json.dumps(channels)}\nstructures = {json.dumps(structures)}\n{top}\n'
    Path("sources.toml").write_text(f"{text}[sources.a]\n{body}\n", encoding="utf-8")
    return Path("sources.toml")


def converted(body, structures=("heart",), top="", channels=("image",), dataset_id=501, **options):
    return convert(write_sources(body, structures, top, channels), dataset_id, **options)


def refusal(*arguments, **options):
    """The message with which `converted` stops, having written nothing."""
    with pytest.raises(RampError) as caught:
        converted(*arguments, **options)
    assert os.listdir(os.environ["nnUNet_raw"]) == []
    return str(caught.value)


def dataset_json(result):
    return json.loads((result.dataset.raw / "dataset.json").read_text())


def stored_records(result):
    return json.loads((result.dataset.raw / "annotation_table.json").read_text())["cases"]


def stored(result, case="a_1", channel=None):
    """The case's label file, or one of its channels."""
    name = f"labelsTr/{case}" if channel is None else f"imagesTr/{case}_{channel:04d}"
    return sitk.ReadImage(result.dataset.raw / f"{name}{dataset_json(result)['file_ending']}")


def labels(result, case="a_1"):
    return sitk.GetArrayFromImage(stored(result, case))


def pixels(result, case="a_1", channel=0):
    return sitk.GetArrayFromImage(stored(result, case, channel))


def as_nnunet_reads(result, path):
    from nnunet_ramp.storage.dataset.reader import nnunet_reader

    array, properties = nnunet_reader(dataset_json(result), path).read_images([str(path)])
    return array[0], properties


def laid_on(mask, image):
    """What a viewer shows of `mask` on the voxels of `image`."""
    return sitk.GetArrayFromImage(sitk.Resample(mask, image, interpolator=sitk.sitkNearestNeighbor))


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def same(first, second):
    np.testing.assert_array_equal(first, second)


def write_raw(name, label_values, cases, channel="MR", **extra):
    folder = Path(os.environ["nnUNet_raw"]) / name
    for index, (case, values) in enumerate(cases.items()):
        save(folder / "imagesTr" / f"{case}_0000.nrrd", noise(int(name[7:10]) * 100 + index))
        save(folder / "labelsTr" / f"{case}.nrrd", values)
    content = {"channel_names": {"0": channel}, "labels": {"background": 0, **label_values}, "file_ending": ".nrrd"}
    (folder / "dataset.json").write_text(json.dumps(content | {"numTraining": len(cases)} | extra))
    return folder
