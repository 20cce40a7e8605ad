"""Labels of an existing dataset that turn out to be unions, and so must lose their values."""

import shutil
from dataclasses import replace
from typing import Any

import numpy as np

from nnunet_ramp.annotation.labels import LabelScheme
from nnunet_ramp.annotation.unions import UNIONS_KEY, Unions, stand_in, union_faults
from nnunet_ramp.errors import Faults, RampError
from nnunet_ramp.parallel import for_each_case
from nnunet_ramp.storage.dataset.publish import Description, case_digest, dataset_digest, staged_dataset
from nnunet_ramp.storage.dataset.raw_dataset import OpenDataset


def with_unions(raw: OpenDataset, unions: Unions) -> dict[str, Any]:
    """Its `dataset.json` with these unions too. Labels of their names go, and the others close the gaps."""
    content, unions = dict(raw.dataset_json), {**raw.scheme.unions, **unions}
    kept = [name for name in raw.scheme.structures if name not in unions]
    Faults(f"--union: {fault}." for fault in union_faults(unions, kept, raw.scheme.has_regions)).raise_any()
    if changed := [name for name, parts in raw.scheme.unions.items() if tuple(unions[name]) != parts]:
        raise RampError(f"{changed[0]} is a union of other parts already. Convert the dataset again to change that.")
    if len(kept) < len(raw.scheme.structures):
        if "dataset" in content:
            raise RampError(f"{raw.dataset.name} lists files that lie elsewhere. Use `merge` with --union instead.")
        names = ["background", *kept, *["ignore"] * (raw.scheme.ignore is not None)]
        content["labels"] = {name: value for value, name in enumerate(names)}
    return content | {UNIONS_KEY: {name: list(parts) for name, parts in unions.items()}} if unions else content


def republish(raw: OpenDataset, description: Description) -> Description:
    """Replace the dataset with one whose label files have the new values. The old one moves aside, whole."""
    scheme, table = LabelScheme.from_dataset_json(description.dataset_json), description.table

    def rewrite(case: str) -> str:
        files, stored = raw.files[case], raw.labels(case)
        lookup = _new_values(raw.scheme, scheme, table.cases[case].annotated)
        path = raw.reader.write(folder / "labelsTr" / files.label.name, lookup[stored.values], stored.properties)
        return case_digest([*files.images, path])

    with staged_dataset(raw.dataset.id, raw.dataset.name.partition("_")[2], overwrite=True) as folder:
        shutil.copytree(raw.folder, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("labelsTs"))
        digests = for_each_case(rewrite, raw.files, "Renumbering labels")
        description = replace(description, table=table.model_copy(update={"digest": dataset_digest(digests.values())}))
        description.write(folder)
    return description


def _new_values(old: LabelScheme, new: LabelScheme, annotated: tuple[str, ...]) -> Any:
    """Indexed by old value. What is left of a union beside all of its parts becomes background."""
    lookup = np.zeros(len(old.structures) + 2, np.min_scalar_type(len(old.structures) + 1))
    for name, (value,) in old.values.items():
        part = stand_in(name, annotated, new.unions) if name in new.unions else name
        lookup[value] = new.values[part][0] if part else 0
    lookup[-1] = new.ignore or 0
    return lookup
