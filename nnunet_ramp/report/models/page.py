"""The report on a dataset's trained models."""

from dataclasses import dataclass
from pathlib import Path

from nnunet_ramp.display.overlays import Picture
from nnunet_ramp.errors import RampError
from nnunet_ramp.evaluation.evaluate import evaluate
from nnunet_ramp.evaluation.scores import Evaluation
from nnunet_ramp.parallel import shown
from nnunet_ramp.report.html import check_output, write_page
from nnunet_ramp.report.models import dropouts
from nnunet_ramp.report.models.curves import main_curves, read_logs, term_curves
from nnunet_ramp.report.models.examples import Example, dropout_picture, example, worst_and_best
from nnunet_ramp.report.models.runs import ValidatedRun, runs_of
from nnunet_ramp.report.scans import Scans
from nnunet_ramp.storage.folders import Dataset
from nnunet_ramp.storage.model.choice import matching_models
from nnunet_ramp.storage.model.trained_model import Fold, Model

MOST_EXAMPLES = 50
_DROPOUT_PICTURES = 3


@dataclass(frozen=True)
class Section:
    """All that the page says about one run."""

    model: Model
    folds: tuple[Fold, ...]
    on_training_cases: bool
    has_weights: bool
    shares_patients: bool
    doubts: list[str]
    evaluation: Evaluation
    findings: list[dropouts.Finding]
    dropout_pictures: list[Picture]
    examples: list[Example]
    curves: list[Picture]
    term_curves: list[Picture]

    @property
    def flagged(self) -> list[dropouts.Finding]:
        return [finding for finding in self.findings if finding.flagged]


@dataclass(frozen=True, repr=False)
class Report:
    """What `write_report` wrote. Printing it gives the warnings."""

    path: Path
    sections: list[Section]
    left_out: dict[str, str]
    """Models, each with the reason."""

    def __repr__(self) -> str:
        return f"<Report {self.path}: {len(self.sections)} models>"

    def __str__(self) -> str:
        lines = [f"Left out {name}. {reason}" for name, reason in self.left_out.items()]
        for section in self.sections:
            lines += [f"Warning: {section.model.name} {finding}." for finding in section.flagged]
            if section.doubts:
                lines.append(f"Warning: the scores of {section.model.name} do not count as held out. See the report.")
        return "\n".join([*lines, f"Report: {self.path}"])


def write_report(
    dataset: int | str,
    output: Path | str | None = None,
    *,
    configuration: str | None = None,
    trainer: str | None = None,
    plans: str | None = None,
    examples: int = 3,
) -> Report:
    """One offline HTML page: who annotated what, and each model's scores, lost structures, cases and curves.

    Args:
        dataset: Its id or name.
        output: The page. By default `report.html` in the dataset's results folder.
        configuration, trainer, plans: Keep only the models with this name. By default, all that are validated.
        examples: How many worst and how many best cases to show per model. Each is predicted once more for its
            uncertainty, unless it was validated with `--npz`.
    """
    if not 0 <= examples <= MOST_EXAMPLES:
        raise RampError(f"--examples is {examples}. Expected 0 to {MOST_EXAMPLES}.")
    found = Dataset.find(dataset)
    models = matching_models(found, *([name] if name else [] for name in (configuration, trainer, plans)))
    scans = Scans.find_raw(found)
    scans.check_cases_listed()
    runs, left_out = [], {}
    for model in models:
        validated = runs_of(scans, model) if model.was_trained_on(scans.dataset_json) else None
        current = [run for run in validated or () if run.is_current()]
        runs += current
        if model.predates(scans.dataset_json):
            succeeded = not all(other.predates(scans.dataset_json) for other in models)
            advice = "" if succeeded else f" Continue it with: {model.continuing_command()}"
            left_out[model.name] = f"It was trained before the dataset was updated, and still predicts.{advice}"
        elif validated is None or len(current) < len(validated):
            left_out[model.name] = (
                "It, or a fold of it, was trained on other data than the dataset holds now. Train it again."
            )
        elif not validated:
            remedies = [f"Run: {model.validation_command(fold)}" for fold in model.trained_folds()]
            left_out[model.name] = f"No fold has finished its validation. {[*remedies, 'Train one to its end.'][0]}"
    if not runs:
        reasons = "\n".join(f"  {name}: {reason}" for name, reason in left_out.items())
        raise RampError(f"There is no model to report on:\n{reasons}")
    path = check_output(found.results / "report.html" if output is None else Path(output))

    usual = dropouts.usual_sizes(scans)
    sections = []
    while runs:  # A run holds its networks, so each is let go once it is described.
        sections.append(_section(runs.pop(0), usual, examples))
    gaps = dropouts.gaps(scans)
    write_page(
        "report.html",
        path,
        scans,
        has_model_labels=any(record.model_labelled for record in scans.table.cases.values()),
        same_cases=len({frozenset(section.evaluation.predictions) for section in sections}) == 1,
        gaps=gaps,
        unmeasured=sorted({name for names in gaps.values() for name in names} - usual.keys()),
        sections=sections,
        left_out=left_out,
    )
    return Report(path, sections, left_out)


def _section(run: ValidatedRun, usual: dict[str, dropouts.Usual], examples: int) -> Section:
    model, scans = run.model, run.scans
    evaluation = evaluate(scans.dataset, model.fold("all") if run.on_training_cases else model.folder)
    findings = dropouts.find_dropouts(run, usual)
    flagged = [finding for finding in findings if finding.flagged]
    worst, best = worst_and_best(evaluation, examples)
    chosen = [(score, False) for score in worst] + [(score, True) for score in best]
    logs = read_logs(run)
    return Section(
        model=model,
        folds=run.folds,
        on_training_cases=run.on_training_cases,
        has_weights=bool(run.trained_folds),
        shares_patients=run.shares_patients(),
        doubts=model.doubts(run.folds),
        evaluation=evaluation,
        findings=findings,
        dropout_pictures=[dropout_picture(run, finding) for finding in flagged[:_DROPOUT_PICTURES]],
        examples=[example(run, score, is_best) for score, is_best in shown(chosen, "Drawing cases")],
        curves=main_curves(logs, scans.scheme.structures) if logs else [],
        term_curves=term_curves(logs),
    )
