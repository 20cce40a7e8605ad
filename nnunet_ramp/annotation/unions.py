"""Unions: outlines that cover several structures without telling them apart.

A union has no label value, so the network has no output for it. Its voxels are stored under the value of one of its
parts, the stand-in, and the annotation table says that they may be any of the parts that the case leaves open.
"""

from collections.abc import Collection, Mapping, Sequence
from itertools import combinations

from nnunet_ramp.errors import suggestion

UNIONS_KEY = "ramp_unions"
"""In `dataset.json`: each union's parts."""
Unions = Mapping[str, Sequence[str]]


def within(union: str, unions: Unions) -> set[str]:
    """Its parts, and the smaller unions of those."""
    parts = set(unions[union])
    return parts | {other for other, theirs in unions.items() if set(theirs) < parts}


def covered(names: Collection[str], unions: Unions) -> set[str]:
    """The structures that these structures and unions hold."""
    return {part for name in names for part in unions.get(name, (name,))}


def stand_in(union: str, annotated: Collection[str], unions: Unions) -> str | None:
    """The first part that no finer outline of the case holds. None if those hold them all."""
    taken = covered(within(union, unions).intersection(annotated), unions)
    return next((part for part in unions[union] if part not in taken), None)


def union_faults(unions: Unions, structures: Sequence[str], has_regions: bool) -> list[str]:
    faults = ["unions need structures that exclude each other, and regions do not"] if unions and has_regions else []
    taken = {"", "background", "ignore", *map(str.casefold, structures)}
    for name, parts in unions.items():
        if name.casefold() in taken:
            faults.append(f"'{name}' cannot name a union. A union is no structure, and needs a name of its own")
        taken.add(name.casefold())
        if len(set(parts)) < 2:
            faults.append(f"the union '{name}' needs at least two parts")
        faults += [
            f"the union '{name}' names '{part}', which is no structure. {suggestion(part, structures)}"
            for part in parts
            if part not in structures
        ]
    for (first, ours), (second, theirs) in combinations(((name, set(parts)) for name, parts in unions.items()), 2):
        if ours & theirs and not (ours < theirs or theirs < ours):
            faults.append(f"the unions '{first}' and '{second}' share a part, so one must lie inside the other")
    return faults
