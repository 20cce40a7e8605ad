"""nnU-Net's choice of configuration, ensemble and postprocessing, scored on what is annotated."""

import shlex
import shutil
from collections.abc import Mapping, Sequence
from itertools import combinations
from pathlib import Path

from nnunet_ramp.arguments import as_list
from nnunet_ramp.atomic import replacing_folder
from nnunet_ramp.errors import RampError, some_of
from nnunet_ramp.evaluation.metrics.bootstrap import Observation, estimate
from nnunet_ramp.evaluation.nnunet_summary import overlap_summary, save_summary
from nnunet_ramp.evaluation.references import PredictionFiles, References, find_references
from nnunet_ramp.evaluation.scoring import Counts, overlaps_of, score_cases
from nnunet_ramp.parallel import for_each_case
from nnunet_ramp.selection.choice_files import write_choice, write_instructions
from nnunet_ramp.selection.ensembles import has_probabilities, write_ensemble
from nnunet_ramp.selection.postprocessing import (
    Step,
    apply_steps,
    choose_steps,
    mean_dice,
    validated_structures,
)
from nnunet_ramp.selection.ranking import Candidate, Selection
from nnunet_ramp.storage.dataset.raw_dataset import OpenDataset
from nnunet_ramp.storage.dataset.reader import CaseReader
from nnunet_ramp.storage.dataset.splits import SPLITS_FILE
from nnunet_ramp.storage.folders import Dataset, read_json
from nnunet_ramp.storage.model.choice import (
    DEFAULT_TRAINER,
    SELECTION_FOLDER,
    matching_models,
    parse_fold,
)
from nnunet_ramp.storage.model.instructions import postprocessing_command, prediction_commands
from nnunet_ramp.storage.model.trained_model import Fold, Model


def find_best(
    dataset: int | str,
    configurations: str | Sequence[str] = (),
    *,
    trainers: str | Sequence[str] = (),
    plans: str | Sequence[str] = (),
    folds: Fold | Sequence[Fold] = (),
    ensembles: bool = True,
) -> Selection:
    """Rank the trained models and their pairs by cross-validation Dice, and choose the winner's postprocessing.

    Predictions stay unmasked, and each case is scored on its annotated structures. By default this takes every
    validated model and fold, but on partial labels no stock trainer's. An earlier result stays until the new is whole.

    Example:
        find_best(501, ["2d", "3d_fullres"]).best.name
    """
    opened = OpenDataset.find(dataset)
    found, dataset_json = opened.dataset, opened.dataset_json
    models = matching_models(found, as_list(configurations), as_list(trainers), as_list(plans))
    models, notes = _competing(opened, models, named=bool(trainers))
    models, chosen_folds, on_folds = _validated(found, models, as_list(folds), named=bool(configurations))
    notes += on_folds
    predictions, references = _gather(opened, models, chosen_folds)
    reader = opened.reader
    pairs = list(combinations([m for m in models if has_probabilities(predictions[m])], 2)) if ensembles else []
    if ensembles and len(models) > 1:
        notes += [
            f"{model.name} is in no ensemble, because it has no saved probabilities. For each fold, run: "
            + model.validation_command(chosen_folds[0])
            for model in models
            if not has_probabilities(predictions[model])
        ]

    def candidate(members: tuple[Model, ...], counts: Counts) -> Candidate:
        dice = estimate(
            Observation(overlap.dice, case, references.records[case].patient_key(case), name)
            for case, scored in counts.items()
            for name, overlap in scored.items()
            if name in reader.scheme.structures  # A union's voxels are its parts', and would count twice.
        )
        return Candidate(members, dice, mean_dice(counts, reader.scheme.structures))

    folder = found.results / SELECTION_FOLDER
    with replacing_folder(folder) as scratch:
        files: dict[tuple[Model, ...], Mapping[str, Path]] = {(model,): predictions[model] for model in models}
        counts = {key: score_cases(reader, each, references, overlaps_of) for key, each in files.items()}
        validated = validated_structures(counts[(models[0],)]).intersection(reader.scheme.structures)
        if not validated:
            raise RampError("No validation case holds an annotated structure, so there is nothing to choose by.")
        for number, pair in enumerate(pairs):
            members = {model: predictions[model] for model in pair}
            files[pair] = write_ensemble(members, reader, scratch / "ensembles" / str(number))
            counts[pair] = score_cases(reader, files[pair], references, overlaps_of)
        ranked = sorted((candidate(*item) for item in counts.items()), key=lambda each: -each.dice.mean)
        best = ranked[0].models
        decisions = choose_steps(reader, files[best], references, counts[best], dataset_json)
        steps = [decision.step for decision in decisions if decision.adopted]
        final = _write_postprocessed(reader, files[best], steps, scratch / "postprocessed")
        final_counts = score_cases(reader, final, references, overlaps_of)
        final = {case: folder / path.relative_to(scratch) for case, path in final.items()}
        summary = overlap_summary(final_counts, final, references.files, dataset_json)
        save_summary(summary, scratch / "postprocessed" / "summary.json")
        if unseen := [name for name in reader.scheme.structures if name not in validated]:
            notes.append(f"No validation case holds {some_of(unseen, 30)}. Nothing here shows that a model finds it.")
        commands = prediction_commands(found.name, best, chosen_folds)
        paths = (shlex.quote(str(folder.absolute() / name)) for name in ("postprocessing.pkl", "plans.json"))
        commands.append(postprocessing_command(*paths))
        postprocessed = candidate(best, final_counts)
        selection = Selection(
            tuple(ranked), tuple(chosen_folds), tuple(decisions), postprocessed, folder, tuple(commands), tuple(notes)
        )
        write_choice(selection, scratch)
        if pairs:
            shutil.rmtree(scratch / "ensembles")
    write_instructions(found, selection, models, ensembles)
    return selection


def _competing(opened: OpenDataset, models: list[Model], named: bool) -> tuple[list[Model], list[str]]:
    """A stock model can learn to draw only each source's own structure, and would win, as no score shows that."""
    table, scheme = opened.stored_table, opened.scheme
    partial = table and not all(scheme.is_complete(each.annotated) for each in table.cases.values())
    misled = [model for model in models if partial and not model.heeded_table]
    reason = "has learnt that unannotated structures are background, which these scores cannot show"
    if named:
        return models, [f"{model.name} {reason}." for model in misled]
    if misled == models:
        raise RampError(
            f"{some_of(model.name for model in misled)} {reason}. "
            f"Train with -tr {DEFAULT_TRAINER}, or name its trainer with -tr to rank it all the same."
        )
    notes = [f"{model.name} is left out: it {reason}." for model in misled]
    return [model for model in models if model not in misled], notes


def _validated(
    dataset: Dataset, models: Sequence[Model], folds: Sequence[Fold], named: bool
) -> tuple[list[Model], list[int], list[str]]:
    """The models to compare, the folds that they all have, and what the user should know about both."""
    if "all" in folds:
        raise RampError(
            "Fold 'all' is validated on its own training cases, so it cannot rank models. Name numbered folds."
        )
    earlier = [model for model in models if model.predates(dataset.dataset_json())]
    earlier = earlier if len(earlier) < len(models) else []  # With no other, `check_trained_on` says what to do.
    models = [model for model in models if model not in earlier]
    unfinished = [model for model in models if not model.validated_folds()]
    if unfinished and (named or len(unfinished) == len(models)):
        raise RampError(
            f"No numbered fold of {some_of(model.name for model in unfinished)} has a finished validation. "
            "Train fold 0 or more, with --npz for ensembles."
        )
    notes = [f"{model.name} is left out: no numbered fold has a finished validation." for model in unfinished]
    notes += [f"{model.name} is left out: it was trained before the dataset was updated." for model in earlier]
    models = [model for model in models if model not in unfinished]
    chosen = sorted({int(parse_fold(fold)) for fold in folds} or {f for m in models for f in m.validated_folds()})
    if any(set(chosen) - set(model.validated_folds()) for model in models):
        listing = "\n".join(f"  {model.name}: {' '.join(map(str, model.validated_folds()))}" for model in models)
        raise RampError(
            f"Models are compared on the same folds, here {' '.join(map(str, chosen))}, but these are finished:\n"
            f"{listing}\nTrain the others, name fewer folds with -f, or name fewer models with -c and -tr."
        )
    for model in models:
        model.check_trained_on(dataset, chosen)
        notes += [f"{model.name}: {doubt}" for doubt in model.doubts(chosen)]
        for first in model.stages()[:-1]:
            # Its input would come from a model that trained on the validation cases, and it could not predict either.
            if lacking := [fold for fold in chosen if fold not in first.validated_folds()]:
                raise RampError(
                    f"The first stage {first.name} has not validated fold {some_of(lacking)}, so the scores of its "
                    "cascade are no cross-validation. Train the same numbered folds of both stages, in order."
                )
    splits = dataset.preprocessed / SPLITS_FILE
    if splits.is_file() and len(chosen) < (total := len(read_json(splits))):
        notes.append(f"The choice rests on {len(chosen)} of {total} folds.")
    return models, chosen, notes


def _gather(
    opened: OpenDataset, models: Sequence[Model], folds: Sequence[int]
) -> tuple[dict[Model, dict[str, Path]], References]:
    gathered = {model: model.cross_validation_predictions(folds) for model in models}
    everything = {case: path for found in gathered.values() for case, path in found.items()}
    references = find_references(opened, PredictionFiles(everything, from_validation=True), None, None, True)
    # A stock trainer also validates the cases that ours leave out.
    cases = [case for case, record in references.records.items() if record.can_validate]
    if not cases:
        raise RampError("These folds validated no annotated case, so there is nothing to choose by.")
    for model, found in gathered.items():
        if lacking := [case for case in cases if case not in found]:
            raise RampError(
                f"{model.name} did not validate {some_of(lacking)}, and another model did, so they come from "
                "different splits. Train them on one splits_final.json, or name fewer models with -c and -tr."
            )
    return (
        {model: {case: found[case] for case in cases} for model, found in gathered.items()},
        References(
            {case: references.files[case] for case in cases}, {case: references.records[case] for case in cases}
        ),
    )


def _write_postprocessed(
    reader: CaseReader, predictions: Mapping[str, Path], steps: Sequence[Step], folder: Path
) -> dict[str, Path]:
    folder.mkdir()

    def write(case: str) -> Path:
        prediction, path = reader.prediction(predictions[case]), folder / predictions[case].name
        return reader.write(path, apply_steps(steps, prediction.values), prediction.properties)

    return for_each_case(write, predictions, "Postprocessing")
