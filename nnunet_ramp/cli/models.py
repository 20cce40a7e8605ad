"""Commands that score, choose, apply and ship models."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

commands = typer.Typer()

DatasetName = Annotated[str, typer.Argument(metavar="ID", help="The dataset's id or name.")]
Configurations = Annotated[
    list[str] | None,
    typer.Option("-c", help="The configuration, or several as an ensemble. Default: the choice of find-best."),
]
Trainer = Annotated[str | None, typer.Option("-tr", help="The trainer, if several have trained the configuration.")]
Plans = Annotated[str | None, typer.Option("-p", help="The plans, if several have the configuration.")]
Folds = Annotated[
    list[str] | None, typer.Option("-f", help="The folds, such as 0 1 2 or all. Default: those finished.")
]
Checkpoint = Annotated[str, typer.Option("-chk", help="The checkpoint of each fold.")]
Device = Annotated[
    str | None, typer.Option("-device", "--device", help="cuda, cpu or mps. Default: cuda if there is one.")
]


class ListsAsInNnUNet(TyperCommand):
    """Takes `-f 0 1 2`, as nnU-Net's commands do, besides `-f 0 -f 1 -f 2`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        lists = {name for parameter in self.params if parameter.multiple for name in parameter.opts}
        spelled_out: list[str] = []
        for word in args:
            if not word.startswith("-") and len(spelled_out) > 1 and spelled_out[-2] in lists:
                spelled_out.append(spelled_out[-2])
            spelled_out.append(word)
        return super().parse_args(ctx, spelled_out)


@commands.command()
def evaluate(
    dataset: DatasetName,
    predictions: Annotated[
        Path, typer.Argument(help="A folder of predictions, or a trained model's folder for its cross-validation.")
    ],
    output: Annotated[
        Path | None, typer.Option("-o", "--output", metavar="FILE.json", help="Save this, and CSV files beside it.")
    ] = None,
    references: Annotated[
        Path | None, typer.Option(help="A folder of label maps to score against. Default: the training labels.")
    ] = None,
    missing: Annotated[
        str | None, typer.Option(metavar="absent|unknown", help="What a structure is that such a reference lacks.")
    ] = None,
    compare: Annotated[Path | None, typer.Option(help="A second model's predictions, to compare case by case.")] = None,
    subset: Annotated[bool, typer.Option("--subset", help="Leave out cases that lack a prediction.")] = False,
    voxels: Annotated[bool, typer.Option("--voxels", help="Measure in voxels, even if the spacing is known.")] = False,
    tolerance: Annotated[float, typer.Option(help="Of the surface Dice, in the distances' unit.")] = 2.0,
) -> None:
    """Score predictions on what is annotated."""
    from nnunet_ramp.evaluation.evaluate import evaluate

    evaluation = evaluate(
        dataset,
        predictions,
        output=output,
        references=references,
        missing=missing,
        compare=compare,
        subset=subset,
        voxels=voxels,
        tolerance=tolerance,
    )
    print(evaluation)
    print(f"\nWrote {output} and the CSV files beside it." if output else "\nFor each case's scores, add -o FILE.json.")


@commands.command(cls=ListsAsInNnUNet)
def find_best(
    dataset: DatasetName,
    configurations: Annotated[list[str] | None, typer.Option("-c", help="Only these configurations.")] = None,
    trainers: Annotated[list[str] | None, typer.Option("-tr", help="Only these trainers.")] = None,
    plans: Annotated[list[str] | None, typer.Option("-p", help="Only these plans.")] = None,
    folds: Annotated[list[str] | None, typer.Option("-f", help="Only these folds.")] = None,
    single: Annotated[bool, typer.Option("--no-ensembles", "--disable_ensembling", help="Try no pairs.")] = False,
) -> None:
    """Choose the best model or ensemble, and its postprocessing."""
    from nnunet_ramp.selection.find_best import find_best

    selection = find_best(
        dataset,
        configurations or (),
        trainers=trainers or (),
        plans=plans or (),
        folds=folds or (),
        ensembles=not single,
    )
    print(selection)


@commands.command(cls=ListsAsInNnUNet)
def complete(
    dataset: DatasetName,
    new_id: Annotated[int, typer.Option("-d", metavar="NEW_ID", help="The id of the new dataset.")],
    configurations: Configurations = None,
    trainer: Trainer = None,
    plans: Plans = None,
    folds: Folds = None,
    checkpoint: Checkpoint = "checkpoint_final.pth",
    device: Device = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Move a dataset with the new id aside.")] = False,
) -> None:
    """Make a fully labelled dataset, with the missing structures from a model."""
    from nnunet_ramp.labelling.complete import complete

    completion = complete(
        dataset,
        new_id,
        configurations or (),
        trainer=trainer,
        plans=plans,
        folds=folds or (),
        checkpoint=checkpoint,
        device=device,
        overwrite=overwrite,
    )
    print(completion)


@commands.command(cls=ListsAsInNnUNet)
def export(
    dataset: DatasetName,
    output: Annotated[Path, typer.Option("-o", "--output", metavar="MODEL.zip", help="The file to write.")],
    configurations: Configurations = None,
    trainer: Trainer = None,
    plans: Plans = None,
    folds: Folds = None,
    checkpoint: Checkpoint = "checkpoint_final.pth",
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the file if it exists.")] = False,
) -> None:
    """Write a model that stock nnU-Net installs and runs without this package."""
    from nnunet_ramp.prediction.export import export

    exported = export(
        dataset,
        output,
        configurations or (),
        trainer=trainer,
        plans=plans,
        folds=folds or (),
        checkpoint=checkpoint,
        overwrite=overwrite,
    )
    print(exported)
