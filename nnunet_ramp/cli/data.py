"""Commands that make datasets."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from nnunet_ramp.errors import RampError

if TYPE_CHECKING:
    from nnunet_ramp.conversion.convert import Conversion

commands = typer.Typer()

DatasetId = Annotated[str, typer.Argument(metavar="ID", help="The dataset's id or name.")]
NewId = Annotated[int, typer.Option("-d", "--dataset", metavar="ID", help="The id of the new dataset.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Move a dataset with this id aside, with its results.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Check everything and print the summary, but write nothing.")]
Workers = Annotated[int | None, typer.Option(min=1, help="Cases to hold at once. By default, one per core.")]
Patient = Annotated[
    str | None, typer.Option(metavar="PATTERN", help="The patient in a case's name, such as '{patient}_frame*'.")
]
Size = Annotated[tuple[int, int] | None, typer.Option(metavar="ROWS COLUMNS", help="Scale 2D images to this size.")]
AnyIntensity = Annotated[
    bool, typer.Option("--any-intensity", help="Accept scans that seem of another modality, scale or channel order.")
]
_UNION = "lungs=left_lung,right_lung"
Unions = Annotated[
    list[str] | None,
    typer.Option("--union", metavar="NAME=PARTS", help=f"One outline for several structures, such as {_UNION}."),
]
Meanings = Annotated[
    list[str] | None,
    typer.Option(
        metavar="[STRUCTURE=]unknown|absent",
        help="What it means when a case holds no voxel of a structure: nobody outlined it, or it is not there.",
    ),
]


@commands.command()
def scan(
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="A DICOM export, with any names and subfolders.")],
    output: Annotated[
        Path | None, typer.Option("-o", "--output", metavar="FILE", help="Draft a sources file, such as sources.toml.")
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace that file if it exists.")] = False,
    workers: Annotated[int | None, typer.Option(min=1, help="Files to read at once. By default, one per core.")] = None,
) -> None:
    """List the patients, series and ROI names of a DICOM export, and draft a sources file."""
    from nnunet_ramp.conversion.scan import scan

    print(scan(folder, output, overwrite=overwrite, workers=workers))
    if output is not None:
        print(f"Wrote {output}. Check its structures and names. Next: nnunet-ramp convert {output} -d 501 --dry-run")


@commands.command()
def convert(
    sources: Annotated[Path, typer.Argument(metavar="SOURCES", help="The sources file (TOML).")],
    dataset: NewId,
    update: Annotated[
        bool, typer.Option("--update", help="Add new cases and changed labels to this dataset, and keep its folds.")
    ] = False,
    overwrite: Overwrite = False,
    dry_run: DryRun = False,
    workers: Workers = None,
) -> None:
    """Make an nnU-Net dataset from the files that a sources file names."""
    from nnunet_ramp.conversion.convert import convert

    _report(convert(sources, dataset, update=update, overwrite=overwrite, dry_run=dry_run, workers=workers), dry_run)


@commands.command()
def merge(
    datasets: Annotated[list[str], typer.Argument(metavar="ID...", help="The datasets to merge.")],
    dataset: NewId,
    name: Annotated[str, typer.Option(help="The name of the new dataset.")] = "Merged",
    empty: Meanings = None,
    region: Annotated[
        list[str] | None, typer.Option(metavar="OUTER=INNER", help="A structure that is part of another.")
    ] = None,
    union: Unions = None,
    patient: Patient = None,
    size: Size = None,
    any_intensity: AnyIntensity = False,
    overwrite: Overwrite = False,
    dry_run: DryRun = False,
    workers: Workers = None,
) -> None:
    """Make one nnU-Net dataset from several, matching structures by name."""
    from nnunet_ramp.conversion.merge import merge

    merged = merge(
        datasets,
        dataset,
        name=name,
        empty=dict(_pairs(empty)),
        regions=_parts("--region", region, "liver=tumour"),
        unions=_parts("--union", union, _UNION),
        patient=patient,
        size=size,
        any_intensity=any_intensity,
        overwrite=overwrite,
        dry_run=dry_run,
        workers=workers,
    )
    _report(merged, dry_run)


@commands.command()
def annotate(
    dataset: DatasetId,
    missing: Meanings = None,
    table: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="A presence table (CSV or xlsx): no is absent; yes or empty is not outlined."
        ),
    ] = None,
    union: Unions = None,
    patient: Patient = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Renew an annotation table.")] = False,
    dry_run: DryRun = False,
    workers: Annotated[int | None, typer.Option(min=1, help="Cases to hold at once. By default, up to four.")] = None,
) -> None:
    """Add the annotation table to an nnU-Net dataset whose cases miss some labels."""
    from nnunet_ramp.conversion.annotate import annotate

    annotated = annotate(
        dataset,
        missing=dict(_pairs(missing)),
        table=table,
        unions=_parts("--union", union, _UNION),
        patient=patient,
        overwrite=overwrite,
        dry_run=dry_run,
        workers=workers,
    )
    _report(annotated, dry_run)


@commands.command()
def fingerprint(dataset: DatasetId) -> None:
    """Widen a dataset's CT window again, after planning with --clean or on another machine."""
    from nnunet_ramp.storage.dataset.ct_window import write_fingerprint

    write_fingerprint(dataset)
    print(f"Next, without --clean: nnUNetv2_plan_and_preprocess -d {dataset}")


def _pairs(options: list[str] | None) -> list[tuple[str, str]]:
    """Each NAME=VALUE. A bare value has the empty name."""
    return [(name.strip(), value.strip()) for name, _, value in (option.rpartition("=") for option in options or ())]


def _parts(option: str, given: list[str] | None, example: str) -> dict[str, list[str]]:
    """The parts of each whole, from options that may be repeated. A union's may also be joined by commas."""
    parts: dict[str, list[str]] = {}
    for whole, listed in _pairs(given):
        if not whole:
            raise RampError(f"{option} is '{listed}'. Write OUTER=INNER, such as {example}.")
        parts.setdefault(whole, []).extend(map(str.strip, listed.split(",")) if option == "--union" else [listed])
    return parts


def _report(conversion: "Conversion", dry_run: bool) -> None:
    print(conversion.summary, end="\n\n")
    if dry_run:
        print("Nothing was written.")
    elif conversion.changes is None:
        print(f"Wrote {conversion.dataset.raw}. Next: nnunet-ramp train {conversion.dataset.id}")
