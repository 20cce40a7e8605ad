"""Which trained models a command works on: those that the user names, or the ones that `find-best` chose."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from nnunet_ramp.errors import RampError, some_of, suggestion
from nnunet_ramp.storage.folders import VALIDATION, Dataset, read_json
from nnunet_ramp.storage.model.trained_model import FINAL_CHECKPOINT, Fold, Model

SELECTION_FOLDER = "find_best"
"""Apart from stock's `crossval_results_*` and `ensembles`, whose content stock commands would score as complete."""
DEFAULT_TRAINER = "nnUNetTrainerRAMP"


@dataclass(frozen=True)
class Choice:
    models: tuple[Model, ...]
    """Several are an ensemble."""
    folds: tuple[Fold, ...]
    postprocessing: Path | None = None
    """The steps that `find-best` adopted for just these models and folds."""
    checkpoint: str = FINAL_CHECKPOINT

    def stages(self) -> list[Model]:
        """The models, each after the first stage that it needs if it is a cascade."""
        return list(dict.fromkeys(stage for model in self.models for stage in model.stages()))

    def __str__(self) -> str:
        return f"{' + '.join(model.name for model in self.models)}, folds {' '.join(map(str, self.folds))}"


def validation_digest(models: Sequence[Model], folds: Sequence[Fold]) -> str:
    """Changes when a fold is validated anew with another result, as after training it again."""
    digest = hashlib.sha256()
    for summary in (model.fold(fold) / VALIDATION / "summary.json" for model in models for fold in folds):
        digest.update(summary.read_bytes() if summary.is_file() else b"missing")
    return digest.hexdigest()


def matching_models(
    dataset: Dataset, configurations: Sequence[str] = (), trainers: Sequence[str] = (), plans: Sequence[str] = ()
) -> list[Model]:
    """The dataset's models with any of the given names. A name that matches none is an error."""
    models = [model for model in Model.all_of(dataset) if not model.is_export]
    if not models:
        raise RampError(f"There is no trained model in {dataset.results}. Run: nnunet-ramp train {dataset.id}")
    wanted = {"configuration": configurations, "trainer": trainers, "plans_name": plans}
    found = [m for m in models if all(not names or getattr(m, part) in names for part, names in wanted.items())]
    for among in (models, found):
        for part, names in wanted.items():
            there = sorted({getattr(model, part) for model in among})
            for name in (name for name in names if name not in there):
                hint = suggestion(name, there) if among is models else f"The models are:\n{_listing(models)}"
                raise RampError(f"{dataset.name} has no such model with the {part.replace('_', ' ')} '{name}'. {hint}")
    return found


def choose_models(
    dataset: Dataset,
    configurations: Sequence[str] = (),
    trainer: str | None = None,
    plans: str | None = None,
    folds: Sequence[Fold] = (),
    checkpoint: str = FINAL_CHECKPOINT,
) -> Choice:
    """One model per named configuration. With no name: the choice of `find-best`, or else the only trained model.

    The folds default to the finished numbered ones, or else to `all`.
    """
    found = matching_models(dataset, configurations, [trainer] if trainer else [], [plans] if plans else [])
    named = bool(configurations or trainer or plans)
    best = _best(dataset, required=not named)
    if best is not None and not named:
        models, folds = best.models, folds or best.folds
    else:
        groups = [[m for m in found if m.configuration == name] for name in dict.fromkeys(configurations)] or [found]
        models = tuple(_only(group, best, checkpoint) for group in groups)
    if any(model.dataset_json()["labels"] != models[0].dataset_json()["labels"] for model in models[1:]):
        raise RampError(f"These models have different structures, so they make no ensemble:\n{_listing(models)}")
    if not folds:
        finished = list(dict.fromkeys(fold for model in models for fold in model.trained_folds(checkpoint)))
        folds = [fold for fold in finished if fold != "all"] or finished
    folds = tuple(dict.fromkeys(parse_fold(fold) for fold in folds))
    as_chosen = best and (set(best.models), set(best.folds), best.checkpoint) == (set(models), set(folds), checkpoint)
    choice = Choice(models, folds, best.postprocessing if best and as_chosen else None, checkpoint)
    for model in choice.stages():
        finished = model.trained_folds(checkpoint)
        if lacking := [fold for fold in folds if fold not in finished]:
            raise RampError(
                f"{model.name} has no {checkpoint} in fold {some_of(lacking)}; it has one in "
                f"{some_of(finished) or 'no fold'}. Finish the training, or name other folds with -f."
            )
    return choice


def parse_fold(fold: Fold) -> Fold:
    if fold != "all" and not str(fold).isdecimal():
        raise RampError(f"'{fold}' is no fold. Expected a number such as 0, or 'all'.")
    return fold if fold == "all" else int(fold)


def _best(dataset: Dataset, required: bool) -> Choice | None:
    folder = dataset.results / SELECTION_FOLDER
    if not (folder / "choice.json").is_file():
        return None
    stored = read_json(folder / "choice.json")
    models = tuple(Model(dataset.results / name) for name in stored["models"])
    if stored["validation"] == validation_digest(models, stored["folds"]):
        if required and models[0].version < _latest_version(Model.all_of(dataset), FINAL_CHECKPOINT):
            raise RampError(
                f"find-best chose {' + '.join(stored['models'])}, and a model has been trained on the updated dataset "
                f"since. Run 'nnunet-ramp find-best {dataset.id}' again, or name a model with -c and -p."
            )
        return Choice(models, tuple(stored["folds"]), folder / "postprocessing.pkl" if stored["steps"] else None)
    if required:
        raise RampError(
            f"find-best chose {' + '.join(stored['models'])}, whose results have changed since. "
            f"Run 'nnunet-ramp find-best {dataset.id}' again, or name a model with -c."
        )
    return None


def _only(models: Sequence[Model], best: Choice | None, checkpoint: str) -> Model:
    finished = [model for model in models if model.trained_folds(checkpoint)]
    if not finished:
        raise RampError(f"No fold of these models has a {checkpoint}. Finish the training first:\n{_listing(models)}")
    latest = _latest_version(finished, checkpoint)
    finished = [model for model in finished if model.version >= latest]
    if len({model.configuration for model in finished}) == 1:
        chosen = [model for model in finished if best and model in best.models]
        finished = chosen or [model for model in finished if model.trainer == DEFAULT_TRAINER] or finished
    if len(finished) > 1:
        raise RampError(f"Several models fit. Run 'nnunet-ramp find-best' first, or name one:\n{_listing(finished)}")
    return finished[0]


def _latest_version(models: Sequence[Model], checkpoint: str) -> int:
    """A stock trainer's model does not succeed one of ours, as it has learnt unannotated structures as background."""
    finished = [model for model in models if model.trained_folds(checkpoint)]
    return max((model.version for model in [own for own in finished if own.heeded_table] or finished), default=1)


def _listing(models: Sequence[Model]) -> str:
    return "\n".join(f"  -c {model.configuration} -tr {model.trainer} -p {model.plans_name}" for model in models)
