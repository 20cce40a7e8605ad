"""From new scans to masks or contours, in one step."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from nnunet_ramp.arguments import as_list
from nnunet_ramp.errors import RampError, blaming, some_of
from nnunet_ramp.imaging.grid import Header
from nnunet_ramp.imaging.image_files import Image, ImageFiles
from nnunet_ramp.parallel import shown
from nnunet_ramp.prediction.intake import Intake
from nnunet_ramp.prediction.new_scans import NewScans
from nnunet_ramp.prediction.originals import ENDINGS, Format, Original, parse_formats
from nnunet_ramp.prediction.output_folder import OutputFolder
from nnunet_ramp.prediction.predictor import Predictor, find_device
from nnunet_ramp.prediction.review.findings import ScanReview, review_scan
from nnunet_ramp.prediction.review.page import REVIEW_FILE, REVIEW_PAGE
from nnunet_ramp.prediction.review.views import scan_views
from nnunet_ramp.storage.dataset.publish import case_digest, dataset_digest
from nnunet_ramp.storage.model.choice import Choice
from nnunet_ramp.storage.model.exported import opened_choice, weights_digest
from nnunet_ramp.storage.model.trained_model import FINAL_CHECKPOINT, Fold

_LISTED = 20


@dataclass(frozen=True, repr=False)
class Predictions:
    """What `predict` did. Printing it gives the command's message."""

    folder: Path
    model: str
    files: dict[str, list[Path]]
    """By case, of the scans that this run was given."""
    originals: dict[str, Path]
    """Each case's image file, or one file of its DICOM series."""
    kept: tuple[str, ...]
    """The cases that an earlier run had finished."""
    failures: tuple[str, ...]
    """Why a scan was not predicted."""
    notes: dict[str, list[str]]
    """What was done to scans as they were read, or assumed of them, with their cases."""
    review: tuple[ScanReview, ...]
    """Of all scans in the folder, the most doubtful first."""

    def __repr__(self) -> str:
        return f"<Predictions {self.folder.name}: {len(self.files)} scans, {len(self.failures)} failures>"

    def __str__(self) -> str:
        lines = [
            f"{self.folder} has masks for {len(self.files)} scan{'s' * (len(self.files) != 1)}, from {self.model}."
        ]
        lines += [f"  {files[0].name}  from {self.originals[case]}" for case, files in self.files.items()][:_LISTED]
        lines += [f"  and {len(self.files) - _LISTED} more"] * (len(self.files) > _LISTED)
        lines += [f"An earlier run had finished {len(self.kept)} of them."] * bool(self.kept)
        lines += [f"{note}: {some_of(cases)}." for note, cases in self.notes.items()]
        odd = sum(any(mask.findings for mask in own.masks) for own in self.review)
        lines.append(
            f"Scans with a missing, misplaced or oddly sized mask: {odd} of {len(self.review)}. "
            f"See {self.folder / REVIEW_PAGE} or {REVIEW_FILE}."
        )
        return "\n".join(lines)


def predict(
    model: int | str | Path,
    input: Path | str | Sequence[Path | str],
    output: Path | str,
    configurations: str | Sequence[str] = (),
    *,
    formats: str | Sequence[str] = (),
    trainer: str | None = None,
    plans: str | None = None,
    folds: Fold | Sequence[Fold] = (),
    checkpoint: str = FINAL_CHECKPOINT,
    device: str | None = None,
    series: str | Sequence[str] = (),
    size: tuple[int, int] | None = None,
    any_size: bool = False,
    any_intensity: bool = False,
    orientation: str | None = None,
    part: tuple[int, int] = (1, 1),
    overwrite: bool = False,
) -> Predictions:
    """Predict each scan in `input`, and write its mask on the scan's own grid, with a review of all masks.

    A scan that cannot be predicted goes to `failures`, and the others go on. A second call skips what is finished.

    Args:
        model: A dataset's id or name, or a zip from `export`.
        input: An image, a folder of images or DICOM files, or a pattern with `{case}`; one pattern per channel.
        output: A new folder, or that of an earlier call.
        configurations: With `trainer`, `plans`, `folds` and `checkpoint`, the models. By default, the choice of
            `find_best` with its postprocessing, or else the only trained model.
        formats: Any of 'rtstruct', 'seg', 'nifti', 'slicer' and 'png'. By default, the one that suits each scan.
        device: 'cuda', 'cpu' or 'mps'. By default, a GPU if there is one.
        series: For each channel, what the description of its DICOM series must fit, such as '*venous*'.
        size: The rows and columns for 2D images that are far from the size of the training images.
        any_size: Take such images as they are.
        any_intensity: Take scans whose modality, scale or channel order seems to differ from the training scans'.
        orientation: How the training volumes were stored, such as 'RAS', if the model does not say.
        part: `(3, 10)` predicts the third tenth of the scans. All parts may write to one folder at once.
        overwrite: Predict finished scans again, and move their earlier masks to `replaced/` in the output folder.

    Example:
        predict(501, "new_patients", "contours", formats=["rtstruct", "nifti"]).review[0]
    """
    wanted, (number, count) = parse_formats(formats), part
    if not 1 <= number <= count:
        raise RampError(f"--part is {number}/{count}. Count the parts from 1 to {max(count, 1)}.")
    with opened_choice(model, as_list(configurations), trainer, plans, as_list(folds), checkpoint) as choice:
        intake = Intake.of(choice).with_options(size, any_size, any_intensity, orientation)
        identity = hashlib.sha256(f"{weights_digest(choice)} {size} {orientation}".encode()).hexdigest()
        folder = OutputFolder(Path(output).absolute(), identity)
        job = _Job(choice, find_device(device), intake, wanted, folder, overwrite)
        scans = NewScans(intake.sought, intake.is_2d, anonymous=True, descriptions=as_list(series))
        scans.find(input)
        folder.check_model(scans.cases if overwrite else ())
        return job.run(dict(list(scans.cases.items())[number - 1 :: count]), scans.faults if number == 1 else [])


@dataclass
class _Job:
    choice: Choice
    device: torch.device
    intake: Intake
    formats: list[Format]
    folder: OutputFolder
    overwrite: bool

    def __post_init__(self) -> None:
        self.predictor = Predictor(self.choice, self.device)
        self.dataset = self.choice.models[0].folder.parent.name
        self.notes: dict[str, list[str]] = {}

    def run(self, cases: dict[str, tuple[Image, ...]], faults: Sequence[str]) -> Predictions:
        name, scheme = f"{self.dataset}, {self.choice}", self.predictor.scheme
        self.folder.open(name, scheme)
        files, kept, failures = {}, [], list(faults)
        for case, images in shown(cases.items(), "Predicting"):
            try:
                files[case], predicted = self._finish(case, images)
                kept += [] if predicted else [case]
            except RampError as error:
                failures.append(str(error))
                self.folder.fail(case)
        review = self.folder.review(name, scheme, self.intake.is_2d)
        originals = {case: _files(images[0])[0] for case, images in cases.items()}
        return Predictions(
            self.folder.folder, name, files, originals, tuple(kept), tuple(failures), self.notes, tuple(review)
        )

    def _finish(self, case: str, images: tuple[Image, ...]) -> tuple[list[Path], bool]:
        """The scan's files, and whether it had to be predicted."""
        if self.overwrite:
            self.folder.set_aside(case)
        header = self.intake.header(images)
        original = Original.of(images[0], header, self.intake.layout)
        formats = self.formats or [original.suitable_format(header)]
        original.check(formats)
        for note in header.notes:
            self.notes.setdefault(note, []).append(case)
        with blaming(images[0]):
            digest = _scan_digest(images)
        there = self.folder.written(case, digest)
        if lacking := [name for name in formats if name not in there]:
            self._predict(case, images, header, original, lacking, digest)
        return [self.folder.folder / f"{case}{ENDINGS[name]}" for name in formats], bool(lacking)

    def _predict(
        self,
        case: str,
        images: tuple[Image, ...],
        header: Header,
        original: Original,
        formats: list[Format],
        digest: str,
    ) -> None:
        intake, scheme = self.intake, self.predictor.scheme
        channels = intake.read(images, header)
        try:
            image, spacing, turn = intake.for_network(channels, header)
            prediction = self.predictor.predict(image, spacing)
        except RampError as error:
            raise RampError(f"{images[0]} {error}") from None
        except (MemoryError, torch.cuda.OutOfMemoryError):
            raise RampError(f"{images[0]} does not fit into the free memory. Crop it, or try -device cpu.") from None
        del image
        stored = turn.inverse().of_array(self.predictor.postprocess(prediction.labels))
        review = review_scan(case, stored, intake.layout.grid(header.grid), scheme, intake.profile, prediction.doubts)
        labels = original.on_grid(stored)
        self.folder.begin(case, digest)
        for name in formats:
            original.write(self.folder.folder / case, labels, name, scheme, self.dataset)
        self.folder.finish(digest, review, scan_views(channels, intake.channels, labels, header, scheme, review.shown))


def _files(image: Image) -> Sequence[Path]:
    own = ImageFiles.of(image)
    return own.members or (sorted(filter(Path.is_file, own.path.glob("[!.]*"))) if own.path.is_dir() else [own.path])


def _scan_digest(images: Sequence[Image]) -> str:
    """Equal for a copy of the scan, wherever it lies and whatever its files are called."""
    return dataset_digest(own for image in images for own in sorted(case_digest([path]) for path in _files(image)))
