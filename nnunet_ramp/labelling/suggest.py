"""What to outline next."""

import os
import random
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from nnunet_ramp.annotation.table import CaseRecord
from nnunet_ramp.annotation.unions import Unions
from nnunet_ramp.arguments import as_list
from nnunet_ramp.conversion.drafts.origins import Origins
from nnunet_ramp.conversion.sources.dicom_source import KEY_FILE
from nnunet_ramp.errors import RampError, suggestion
from nnunet_ramp.imaging.image_files import ImageFiles
from nnunet_ramp.labelling.spreading import Pair, drawn_by_people, open_pairs, spread_pairs
from nnunet_ramp.storage.dataset.raw_dataset import OpenDataset
from nnunet_ramp.storage.model.trained_model import FINAL_CHECKPOINT, Fold
from nnunet_ramp.tables import aligned, write_csv


@dataclass(frozen=True)
class Suggestion:
    """One structure to outline in one case."""

    case: str
    structure: str
    source: str
    reason: str
    original: str
    """The scan's file or folder, as `convert` found it. Of a dataset that `convert` did not write, its own copy."""
    drafts: tuple[Path, ...] = ()
    review_score: float | None = None
    """Of a draft that was just predicted, from 0 to 1. The higher it is, the more there may be to correct."""
    findings: tuple[str, ...] = ()
    """What is odd about that draft."""


@dataclass(frozen=True, repr=False)
class Suggestions:
    """What `suggest` chose. Printing it gives the command's message."""

    dataset: str
    pairs: tuple[Suggestion, ...]
    """The most needed first."""
    candidates: int
    """How many pairs there were to choose from."""
    notes: tuple[str, ...] = ()

    def __repr__(self) -> str:
        return f"<Suggestions {self.dataset}: {len(self.pairs)} of {self.candidates} pairs>"

    def __str__(self) -> str:
        if not self.pairs:
            return f"Nothing is left to outline in {self.dataset}."
        lines = [f"Outline these next in {self.dataset} ({len(self.pairs)} of {self.candidates} open pairs):"]
        for number, pair in enumerate(self.pairs, 1):
            rows = [("why", pair.reason), ("scan", pair.original), *(("draft", str(path)) for path in pair.drafts)]
            if pair.review_score is not None:
                rows.append(("review", ", ".join((f"score {pair.review_score:.2f}", *pair.findings))))
            lines += [f"\n{number}. {pair.structure} in {pair.case}", aligned([("", *row) for row in rows])]
        return "\n".join([*lines, *(f"\n{note}" for note in self.notes)])


def suggest(
    dataset: int | str,
    count: int = 10,
    *,
    output: Path | str | None = None,
    structures: str | Sequence[str] = (),
    sources: str | Sequence[str] = (),
    drafts: bool = False,
    formats: str | Sequence[str] = (),
    configurations: str | Sequence[str] = (),
    trainer: str | None = None,
    plans: str | None = None,
    folds: Fold | Sequence[Fold] = (),
    checkpoint: str = FINAL_CHECKPOINT,
    device: str | None = None,
) -> Suggestions:
    """Name the pairs of case and structure to outline next. The same dataset always gives the same list.

    Cases are drawn at random from the sources and patients that lack the rarest structures, and each is named with up
    to three of those. Only the drafts need a model.

    Args:
        dataset: Its id or name.
        count: How many pairs.
        output: A CSV file for the list.
        structures: Only these. By default, all.
        sources: Only cases of these. By default, of all.
        drafts: Write the model's draft of each pair to the folder from which `convert` takes corrections.
        formats: Of the drafts, as for `predict`. Naming one asks for drafts.
        configurations: With `trainer`, `plans`, `folds` and `checkpoint`, the model, as for `predict`.
        device: 'cuda', 'cpu' or 'mps'. By default, a GPU if there is one.

    Example:
        suggest(501, 10, output="next.csv", formats="slicer").pairs[0].drafts
    """
    if count < 1:
        raise RampError(f"-n is {count}. Ask for one pair or more.")
    if output is not None and not (str(output).lower().endswith(".csv") and Path(output).parent.is_dir()):
        raise RampError(f"Cannot write the list to {output}. Name a .csv file in a folder that exists.")
    opened = OpenDataset.find_raw(dataset)
    opened.check_cases_listed()
    table, origins = opened.table, Origins.read(opened)
    names, places = _among(structures, opened.scheme.structures, "structure"), _among(sources, table.sources, "source")
    candidates = [
        pair
        for pair in open_pairs(table, opened.scheme)
        if pair.structure in names and table.cases[pair.case].source in places
    ]
    random.Random(table.identity()).shuffle(candidates)
    chosen = spread_pairs(table, candidates, count)
    found = _described(chosen, opened, origins)
    key = opened.folder / KEY_FILE
    notes = [f"{key} lists the files of each DICOM case."] * key.is_file()
    if chosen and (drafts or formats):
        # The list alone needs no torch.
        from nnunet_ramp.labelling.drafting import Drafter
        from nnunet_ramp.prediction.originals import parse_formats
        from nnunet_ramp.prediction.predictor import find_device
        from nnunet_ramp.storage.model.choice import choose_models

        wanted = parse_formats(formats)
        if origins is None:
            raise RampError(
                f"Corrected drafts come back through a sources file, and {opened.dataset.name} does not say which. "
                f"Convert it again, or convert a sources file that has `nnunet = {opened.dataset.id}`."
            )
        choice = choose_models(opened.dataset, as_list(configurations), trainer, plans, as_list(folds), checkpoint)
        for pair, own in Drafter(opened, origins, choice, find_device(device)).write(chosen, wanted).items():
            score, findings = (own.review.score, own.review.findings) if own.review else (None, ())
            found[pair] = replace(found[pair], drafts=own.files, review_score=score, findings=findings)
        notes.append(
            "Correct each draft, and save it in its folder under the structure's name. Then run:\n"
            f"  nnunet-ramp convert SOURCES.toml -d {opened.dataset.id} --update"
        )
    if output is not None:
        _write_list(Path(output), list(found.values()))
        notes.append(f"Wrote {output}.")
    return Suggestions(opened.dataset.name, tuple(found.values()), len(candidates), tuple(notes))


def _among(given: str | Sequence[str], there: Collection[str], kind: str) -> Collection[str]:
    for name in as_list(given):
        if name not in there:
            raise RampError(f"The dataset has no {kind} '{name}'. {suggestion(name, there)}")
    return as_list(given) or there


def _described(pairs: Sequence[Pair], opened: OpenDataset, origins: Origins | None) -> dict[Pair, Suggestion]:
    table, found = opened.table, {}
    for case, name in pairs:
        image = origins.images[case][0] if origins else ImageFiles(opened.files[case].images[0])
        found[Pair(case, name)] = Suggestion(
            case, name, table.cases[case].source, _reason(opened, case, name), _whereabouts(image)
        )
    return found


def _reason(opened: OpenDataset, case: str, name: str) -> str:
    table = opened.table
    record, patient = table.cases[case], table.patient_of(case)
    outlines = Counter(own.source for own in table.cases.values() if name in drawn_by_people(own))
    cases = len(table.sources[record.source])
    parts = [f"{name} is outlined in {outlines[record.source]} of the {cases} cases of {record.source}"]
    parts += [f"and in {outlines.total() - outlines[record.source]} elsewhere"] * (len(table.sources) > 1)
    new = not any(drawn_by_people(own) for other, own in table.cases.items() if own.patient_key(other) == patient)
    return "; ".join(
        [
            " ".join(parts),
            *["this patient has no outline yet"] * new,
            *_known_so_far(record, name, opened.scheme.unions),
        ]
    )


def _known_so_far(record: CaseRecord, name: str, unions: Unions) -> list[str]:
    if name in record.model_labelled:
        return ["here it is only model-labelled"]
    if joined := [union for union, parts in unions.items() if name in parts and union in record.annotated]:
        return [f"here it is outlined only as a part of {joined[0]}"]
    return ["here it has only a weak label"] * (name in record.presence)


def _whereabouts(image: ImageFiles) -> str:
    if len(image.members) > 1:
        return str(replace(image, path=Path(os.path.commonpath(image.members))))
    return str((image.members or [image.path])[0])


def _write_list(path: Path, pairs: Sequence[Suggestion]) -> None:
    header = ("rank", "case", "structure", "source", "reason", "original", "draft", "review_score", "findings")
    rows = (
        (
            *(number, pair.case, pair.structure, pair.source, pair.reason, pair.original),
            " | ".join(map(str, pair.drafts)),
            pair.review_score and round(pair.review_score, 4),
            " | ".join(pair.findings),
        )
        for number, pair in enumerate(pairs, 1)
    )
    write_csv(path, header, rows)
