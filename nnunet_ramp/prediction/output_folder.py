"""The folder that `predict` fills. Several runs may share it, one after the other or side by side."""

from collections.abc import Collection, Sequence
from pathlib import Path

from filelock import FileLock
from pydantic import BaseModel, ValidationError

from nnunet_ramp.annotation.labels import LabelScheme
from nnunet_ramp.atomic import replacing, write_json, write_text
from nnunet_ramp.display.overlays import Picture
from nnunet_ramp.errors import RampError, some_of
from nnunet_ramp.prediction.originals import ENDINGS
from nnunet_ramp.prediction.prepare import visible_files
from nnunet_ramp.prediction.review.findings import ScanReview
from nnunet_ramp.prediction.review.page import write_review
from nnunet_ramp.storage.dataset.publish import REPLACED, time_stamp
from nnunet_ramp.storage.folders import PREDICTIONS_FILE


class _Done(BaseModel):
    """Written after a scan's masks, so that they count as whole only with it."""

    model: str
    scan: str = ""
    """Hashes of what the masks came from."""
    review: ScanReview | None = None
    """None for a scan that could not be predicted."""
    captions: list[str] = []


class OutputFolder:
    def __init__(self, folder: Path, model: str) -> None:
        """`model` is a hash of all that decides the masks, but for the scan."""
        self.folder, self._model, self._records = folder, model, folder / ".review"
        self._aside = folder / REPLACED / time_stamp()
        if (present := visible_files(folder)) and PREDICTIONS_FILE not in present:
            raise RampError(f"{folder} holds other files. Name a new or empty folder.")

    def check_model(self, replaced: Collection[str]) -> None:
        """Stop if masks of another model would stay beside ours."""
        others = [case for case, done in self._all().items() if done.review and done.model != self._model]
        if staying := [case for case in others if case not in replaced]:
            raise RampError(
                f"{self.folder} holds masks from another model or other options: {some_of(staying)}. Name a new "
                "folder, or give those scans too and pass --overwrite."
            )

    def open(self, name: str, scheme: LabelScheme) -> None:
        self._records.mkdir(parents=True, exist_ok=True)
        write_json(self.folder / PREDICTIONS_FILE, {"model": name, "labels": dict(scheme.values)})

    def written(self, case: str, scan: str) -> set[str]:
        """The formats in which this scan's mask is there."""
        done = self._record(case)
        there = {name for name, path in self._files(case).items() if path.is_file()}
        if there and not (done and done.scan):
            raise RampError(
                f"{self.folder} holds a mask of {case} that it has no record of. Move it, or pass --overwrite."
            )
        if done is None or done.review is None:
            return set()
        if done.scan != scan:
            raise RampError(f"{case} is another scan than the one of that name in {self.folder}. Pass --overwrite.")
        return there

    def set_aside(self, case: str) -> None:
        """Move its masks, which a person may have corrected, to `replaced/<time>/`."""
        (self._records / f"{case}.json").unlink(missing_ok=True)
        for path in filter(Path.is_file, self._files(case).values()):
            self._aside.mkdir(parents=True, exist_ok=True)
            path.rename(self._aside / path.name)

    def begin(self, case: str, scan: str) -> None:
        """So that the masks of an interrupted run are known to be ours, and unfinished."""
        if not ((done := self._record(case)) and done.review):
            self._write(case, _Done(model=self._model, scan=scan))

    def finish(self, scan: str, review: ScanReview, pictures: Sequence[Picture]) -> None:
        for number, picture in enumerate(pictures):
            with replacing(self._records / f"{review.case}.{number}.png") as scratch:
                scratch.write_bytes(picture.png)
        captions = [picture.caption for picture in pictures]
        self._write(review.case, _Done(model=self._model, scan=scan, review=review, captions=captions))

    def fail(self, case: str) -> None:
        if self._record(case) is None:
            self._write(case, _Done(model=self._model))

    def review(self, name: str, scheme: LabelScheme, flat: bool) -> list[ScanReview]:
        """Write the review of all scans in the folder, and return them with the highest score first."""
        with FileLock(self._records / "lock"):
            records = self._all()
            reviews = sorted((done.review for done in records.values() if done.review), key=lambda own: -own.score)

            def pictures(case: str) -> list[Picture]:
                captions = enumerate(records[case].captions)
                return [Picture((self._records / f"{case}.{number}.png").read_bytes(), own) for number, own in captions]

            failed = [case for case, done in records.items() if done.review is None]
            write_review(self.folder, name, scheme, flat, reviews, failed, pictures)
        return reviews

    def _files(self, case: str) -> dict[str, Path]:
        return {name: self.folder / f"{case}{ending}" for name, ending in ENDINGS.items()}

    def _all(self) -> dict[str, _Done]:
        cases = (path.stem for path in sorted(self._records.glob("[!.]*.json")))
        return {case: done for case in cases if (done := self._record(case))}

    def _record(self, case: str) -> _Done | None:
        try:
            return _Done.model_validate_json((self._records / f"{case}.json").read_bytes())
        except (FileNotFoundError, ValidationError):
            return None

    def _write(self, case: str, done: _Done) -> None:
        write_text(self._records / f"{case}.json", done.model_dump_json())
