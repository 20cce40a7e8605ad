"""New scans as a folder for `nnUNetv2_predict`, read as the training scans were."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from math import prod
from pathlib import Path

from nnunet_ramp.arguments import as_list
from nnunet_ramp.atomic import scratch_folder, write_json
from nnunet_ramp.errors import Faults, RampError, some_of
from nnunet_ramp.imaging.channels import BYTES_PER_VOXEL
from nnunet_ramp.imaging.formats.readers import PICTURES
from nnunet_ramp.imaging.grid import Header
from nnunet_ramp.imaging.image_files import Image, ImageFiles
from nnunet_ramp.parallel import map_cases
from nnunet_ramp.prediction.intake import Intake
from nnunet_ramp.prediction.new_scans import ORIGINALS_FILE, NewScans
from nnunet_ramp.prediction.originals import Original
from nnunet_ramp.storage.dataset.stored_layout import describing_json, layout_of, profile_of
from nnunet_ramp.storage.folders import Dataset, read_json


@dataclass(frozen=True, repr=False)
class Prepared:
    """What `prepare` wrote. Printing it gives the command's message."""

    cases: dict[str, Path]
    """Each case's name, and its original."""
    skipped: list[Path]
    """The files that are no scans."""
    folder: Path

    def __repr__(self) -> str:
        return f"<Prepared {self.folder.name}: {len(self.cases)} cases>"

    def __str__(self) -> str:
        left_out = f"No scans for this model, left out: {some_of(self.skipped)}\n" if self.skipped else ""
        return f"{left_out}Wrote {some_of(self.cases)} to {self.folder}. Pass that folder to nnUNetv2_predict with -i."


def prepare(
    dataset: int | str,
    input: Path | str | Sequence[Path | str],
    output: Path | str,
    *,
    series: str | Sequence[str] = (),
    size: tuple[int, int] | None = None,
    any_size: bool = False,
    any_intensity: bool = False,
    orientation: str | None = None,
    overwrite: bool = False,
    workers: int | None = None,
) -> Prepared:
    """Write the scans in `input` to the new folder `output`, for `nnUNetv2_predict`: all of them, or none.

    It needs the dataset, or only a model trained on it. `input` and the options on scans are those of `predict`.

    Example:
        prepare(501, "new_patients", "scans")
    """
    found = Dataset.find(dataset)
    intake = Intake(layout_of(found), profile_of(found))
    if not intake.is_2d and intake.layout.ending in PICTURES:
        raise RampError("The dataset is of 3D TIFF files, which cannot be written. Use `nnunet-ramp predict`.")
    intake = intake.with_options(size, any_size, any_intensity, orientation)
    output = Path(output).absolute()
    _check_output(output, overwrite)
    scans = NewScans(intake.sought, intake.is_2d, anonymous=False, descriptions=as_list(series))
    scans.find(input)
    checked = map_cases(partial(_header, intake), list(scans.cases.values()), "Reading headers", workers=workers)
    Faults([*scans.faults, *(own for own in checked if isinstance(own, str))]).raise_any()
    jobs = [(*scan, own) for scan, own in zip(scans.cases.items(), checked, strict=True) if isinstance(own, Header)]
    with new_folder(output) as staging:
        largest = max(prod(header.grid.shape) for _, _, header in jobs) * BYTES_PER_VOXEL * len(intake.channels)
        results = map_cases(partial(_write, intake, staging), jobs, "Preparing", workers=workers, bytes_each=largest)
        Faults(fault for own in results for fault in own).raise_any()
        record = {
            "ending": intake.layout.ending,
            "channels": len(intake.channels),
            "dataset": found.name,
            "labels": describing_json(found)["labels"],
            "cases": {case: Original.of(images[0], header, intake.layout).as_json() for case, images, header in jobs},
        }
        write_json(staging / ORIGINALS_FILE, record)
    return Prepared({case: ImageFiles.of(images[0]).path for case, images, _ in jobs}, scans.skipped, output)


@contextmanager
def new_folder(output: Path) -> Iterator[Path]:
    """Yield a hidden folder that takes the place of `output` once the block has succeeded."""
    output = output.resolve()
    # A folder that exists stays, as it may be a mount point or a shell's working directory.
    existed = output.exists()
    with scratch_folder(output / "files" if existed else output) as staging:
        yield staging
        if not existed:
            staging.rename(output)
            return
        for old in visible_files(output):
            (output / old).unlink()
        for new in staging.iterdir():
            shutil.move(new, output)


def visible_files(folder: Path) -> set[str]:
    if folder.exists() and not folder.is_dir():
        raise RampError(f"{folder} is a file. Name a new folder.")
    return {path.name for path in folder.glob("[!.]*")}


def _check_output(output: Path, overwrite: bool) -> None:
    if not (present := visible_files(output)):
        return
    if ORIGINALS_FILE in present:
        earlier = read_json(output / ORIGINALS_FILE)
        suffixes = [f"_{index:04d}{earlier['ending']}" for index in range(earlier["channels"])]
        if present <= {ORIGINALS_FILE, *(case + suffix for case in earlier["cases"] for suffix in suffixes)}:
            if overwrite:
                return
            raise RampError(f"{output} holds scans that were prepared earlier. Name a new folder, or pass --overwrite.")
    raise RampError(f"{output} holds other files, which nnU-Net might take for scans. Name a new or empty folder.")


def _header(intake: Intake, images: tuple[Image, ...]) -> Header | str:
    """The scan's header, or its fault."""
    try:
        return intake.header(images)
    except RampError as error:
        return str(error)


def _write(intake: Intake, folder: Path, job: tuple[str, tuple[Image, ...], Header]) -> Faults:
    case, images, header = job
    layout, faults = intake.layout, Faults()
    with faults.gathering():
        for index, voxels in enumerate(intake.read(images, header)):
            try:
                layout.write(
                    folder / f"{case}_{index:04d}", layout.image(voxels, header.grid), layout.grid(header.grid)
                )
            except RampError as error:
                raise RampError(f"{images[0]} {error}") from None
    return faults
