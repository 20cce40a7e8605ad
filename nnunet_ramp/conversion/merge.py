"""Several nnU-Net datasets made into one, with no sources file to write."""

import shlex
from collections.abc import Mapping, Sequence
from itertools import combinations

from nnunet_ramp.annotation.hierarchy import Hierarchy
from nnunet_ramp.annotation.sides import may_be_the_same, side_of
from nnunet_ramp.arguments import as_list
from nnunet_ramp.conversion.convert import Conversion, convert
from nnunet_ramp.errors import Faults, RampError
from nnunet_ramp.imaging.names import plain
from nnunet_ramp.storage.dataset.raw_dataset import OpenDataset


def merge(
    datasets: int | str | Sequence[int | str],
    dataset_id: int,
    *,
    name: str = "Merged",
    empty: str | Mapping[str, str] | None = None,
    regions: Mapping[str, str | Sequence[str]] | None = None,
    unions: Mapping[str, str | Sequence[str]] | None = None,
    patient: str | None = None,
    size: tuple[int, int] | None = None,
    any_intensity: bool = False,
    overwrite: bool = False,
    dry_run: bool = False,
    workers: int | None = None,
) -> Conversion:
    """`convert` with each dataset as a source. Structures match by name, and regions and unions carry over.

    The options mean what they do in a sources file, and apply to every dataset.

    Example:
        merge([3, 9], 501, name="Abdomen", regions={"liver": "liver_tumour"})
    """
    found = [OpenDataset.find_raw(dataset) for dataset in as_list(datasets)]
    if not found or len({raw.folder for raw in found}) < len(found):
        raise RampError("Name each dataset to merge once.")
    if any(raw.folder.name.startswith(f"Dataset{dataset_id:03d}_") for raw in found):
        raise RampError(f"Dataset {dataset_id} is one of those to merge, which stay as they are. Choose a new id.")
    structures: dict[str, str] = {}
    inside = {outer: as_list(inner) for outer, inner in (regions or {}).items()}
    joined = _unions_of(found, unions or {})
    held = []
    for raw in found:
        own = [name for name in raw.scheme.structures if plain(name) not in joined]
        ours = {name: structures.setdefault(plain(name), name) for name in own}
        held.append(set(ours.values()))
        if len(held[-1]) < len(ours):
            raise RampError(f"{raw.folder.name} has labels that differ only in spelling. Use `convert` with a `map`.")
        for first, second in raw.scheme.hierarchy.crossing():
            raise RampError(
                f"The regions {first} and {second} of {raw.folder.name} overlap, and neither lies inside the "
                "other. Use `convert`, with a `map` from its label values to nested structures."
            )
        for outer in ours:
            if parts := raw.scheme.hierarchy.inside(outer):
                inside.setdefault(ours[outer], []).extend(ours[part] for part in parts)
    _check_distinct(Hierarchy.declared(structures.values(), inside), list(structures.values()), held)
    short = [raw.folder.name.partition("_")[2] for raw in found]
    names = short if len(set(map(plain, short))) == len(short) else [raw.folder.name for raw in found]
    settings = {"empty": empty or {}, "patient": patient, "any_intensity": any_intensity}
    content = {
        "name": name,
        "channels": found[0].channels,
        "structures": list(structures.values()),
        "regions": inside,
        "unions": {name: [structures.get(plain(part), part) for part in parts] for name, parts in joined.values()},
        "size": size,
        "sources": {
            source: {"nnunet": raw.folder.as_posix(), **settings} for source, raw in zip(names, found, strict=True)
        },
    }
    return convert(content, dataset_id, overwrite=overwrite, dry_run=dry_run, workers=workers)


def _unions_of(
    datasets: Sequence[OpenDataset], given: Mapping[str, str | Sequence[str]]
) -> dict[str, tuple[str, list[str]]]:
    """Each union's name and parts, by its plain name."""
    unions: dict[str, tuple[str, list[str]]] = {}
    for name, parts in (item for each in (given, *(raw.scheme.unions for raw in datasets)) for item in each.items()):
        _, earlier = unions.setdefault(plain(name), (name, as_list(parts)))
        if set(map(plain, earlier)) != set(map(plain, as_list(parts))):
            raise RampError(f"The union {name} has different parts in different datasets. Use `convert` with a `map`.")
    return unions


def _check_distinct(hierarchy: Hierarchy, structures: Sequence[str], held: Sequence[set[str]]) -> None:
    """Stop at names that may be one anatomy, unless one dataset holds both and so shows that they differ."""
    faults = Faults()
    for first, second in combinations(structures, 2):
        apart = hierarchy.nested(first, second) or any({first, second} <= names for names in held)
        if apart or not may_be_the_same(first, second):
            continue
        if side_of(first) == side_of(second):
            faults.append(
                f"{first} and {second} may be one structure. If so, use `convert`, with "
                f'map = {{ "{first}" = "{second}" }} in the source that has {second}.'
            )
        else:
            whole, part = (first, second) if side_of(second) else (second, first)
            faults.append(
                f"{part} may be a part of {whole}. If the other structures fill {whole}, name each of them, as in "
                f"--union {shlex.quote(f'{whole}={part}')}. If not, pass --region {shlex.quote(f'{whole}={part}')}."
            )
    faults.raise_any(
        "As separate classes they would compete for the same voxels. If they really are separate, use `convert` with "
        "a sources file that lists each. Nothing was written."
    )
