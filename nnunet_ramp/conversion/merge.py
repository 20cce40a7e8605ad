"""Several nnU-Net datasets made into one, with no sources file to write."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from nnunet_ramp.conversion.convert import Conversion, convert_sources
from nnunet_ramp.conversion.sources.nnunet_source import RawDataset
from nnunet_ramp.conversion.sources.schema import parse_sources
from nnunet_ramp.errors import RampError
from nnunet_ramp.imaging.names import plain


def merge(
    datasets: Sequence[int | str],
    dataset_id: int,
    *,
    name: str = "Merged",
    empty: str | Mapping[str, str] | None = None,
    regions: Mapping[str, Sequence[str]] | None = None,
    patient: str | None = None,
    size: tuple[int, int] | None = None,
    overwrite: bool = False,
    dry_run: bool = False,
    workers: int | None = None,
) -> Conversion:
    """`convert` with each dataset as a source. Structures match by name, and the datasets' regions carry over.

    The options mean what they do in a sources file, and apply to every dataset.
    """
    found = [RawDataset.find(dataset) for dataset in datasets]
    if not found or len({raw.folder for raw in found}) < len(found):
        raise RampError("Name each dataset to merge once.")
    if any(raw.folder.name.startswith(f"Dataset{dataset_id:03d}_") for raw in found):
        raise RampError(f"Dataset {dataset_id} is one of those to merge, which stay as they are. Choose a new id.")
    structures: dict[str, str] = {}
    inside = {outer: list(inner) for outer, inner in (regions or {}).items()}
    for raw in found:
        values = {structures.setdefault(plain(own), own): set(members) for own, members in raw.scheme.values.items()}
        if len(values) < len(raw.scheme.values):
            raise RampError(f"{raw.folder.name} has labels that differ only in spelling. Use `convert` with a `map`.")
        for outer, members in values.items():
            for other, others in values.items():
                if others < members:
                    inside.setdefault(outer, []).append(other)
                elif other != outer and others & members and not members < others:
                    raise RampError(
                        f"The regions {outer} and {other} of {raw.folder.name} overlap, and neither lies inside the "
                        "other. Use `convert`, with a `map` from its label values to nested structures."
                    )
    short = [raw.folder.name.partition("_")[2] for raw in found]
    names = short if len(set(map(plain, short))) == len(short) else [raw.folder.name for raw in found]
    settings = {"empty": empty or {}, "patient": patient}
    content = {
        "name": name,
        "channels": found[0].channels,
        "structures": list(structures.values()),
        "regions": inside,
        "size": size,
        "sources": {own: {"nnunet": raw.folder.as_posix(), **settings} for own, raw in zip(names, found, strict=True)},
    }
    config = parse_sources(content, "The options")
    return convert_sources(config, Path.cwd(), dataset_id, overwrite=overwrite, dry_run=dry_run, workers=workers)
