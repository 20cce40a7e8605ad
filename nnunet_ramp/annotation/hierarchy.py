"""Which structure lies inside which."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from itertools import combinations
from typing import Self


@dataclass(frozen=True)
class Hierarchy:
    """Structures as sets of members. One lies inside another if its members are a proper subset of the other's.

    >>> Hierarchy.declared(["liver", "tumour"], {"liver": ["tumour"]}).inside("liver")
    ['tumour']
    """

    members: Mapping[str, frozenset[int | str]]

    @classmethod
    def of_values(cls, values: Mapping[str, Collection[int]]) -> Self:
        """From each structure's label values."""
        return cls({name: frozenset(members) for name, members in values.items()})

    @classmethod
    def declared(cls, structures: Collection[str], parts: Mapping[str, Collection[str]]) -> Self:
        """From the direct parts of each structure that has any."""
        members: dict[str, frozenset[int | str]] = {}
        for name in dict.fromkeys([*structures, *parts]):
            reached, pending = set(), [name]
            while pending:
                if (part := pending.pop()) not in reached:
                    reached.add(part)
                    pending += parts.get(part, ())
            members[name] = frozenset(reached)
        return cls(members)

    def inside(self, name: str) -> list[str]:
        """Its parts, at any depth."""
        return [other for other, members in self.members.items() if members < self.members[name]]

    def around(self, name: str) -> list[str]:
        """The structures that it is part of, the closest first."""
        outer = [other for other, members in self.members.items() if self.members[name] < members]
        return sorted(outer, key=lambda other: len(self.members[other]))

    def nested(self, first: str, second: str) -> bool:
        return self.members[first] < self.members[second] or self.members[second] < self.members[first]

    def crossing(self) -> list[tuple[str, str]]:
        """The pairs that overlap, though neither lies inside the other."""
        pairs = combinations(self.members, 2)
        return [pair for pair in pairs if self.members[pair[0]] & self.members[pair[1]] and not self.nested(*pair)]
