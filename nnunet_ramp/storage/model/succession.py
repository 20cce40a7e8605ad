"""Models of a dataset's earlier versions: how they make way for their successors, and keep predicting."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from nnunet_ramp.atomic import write_json
from nnunet_ramp.errors import RampError
from nnunet_ramp.storage.folders import Dataset, read_json
from nnunet_ramp.storage.model.choice import SELECTION_FOLDER
from nnunet_ramp.storage.model.trained_model import Model


@contextmanager
def models_at_rest(dataset: Dataset) -> Iterator[None]:
    """No model is renamed by another process during the block. Folds are often started side by side."""
    dataset.results.mkdir(parents=True, exist_ok=True)
    with FileLock(dataset.results / ".models.lock"):
        yield


def make_way(model: Model, version: int, log: Path) -> Model | None:
    """If the folder holds a model from before this version of its dataset, rename that, and return it.

    The `log` that the new training has begun there stays.
    """
    dataset = Dataset(model.folder.parent.name)
    with models_at_rest(dataset):
        if not Model.is_at(model.folder) or model.version >= version:
            return None
        for other in Model.all_of(dataset):
            with suppress(RampError):  # A cascade finds its first stage by name, so it follows.
                if other != model and other.version == model.version and model in other.stages():
                    keep_under_lasting_name(other)
        folds = [path.name for path in model.folder.glob("fold_*")]
        kept = keep_under_lasting_name(model)
        for fold in folds:  # A trainer that has just started there expects its folder.
            (model.folder / fold).mkdir(parents=True, exist_ok=True)
        if (moved := kept.folder / log.relative_to(model.folder)).is_file():
            moved.rename(log)
        return kept


def keep_under_lasting_name(model: Model) -> Model:
    kept = Model(model.folder.with_name(model.lasting_name))
    if kept == model:
        return model
    if kept.folder.exists():
        raise RampError(f"{model.folder} is from before an update, and {kept.name} is taken. Move one of them away.")
    model.folder.rename(kept.folder)
    if (path := model.folder.parent / SELECTION_FOLDER / "choice.json").is_file():
        choice = read_json(path)
        write_json(path, choice | {"models": [kept.name if own == model.name else own for own in choice["models"]]})
    return kept
