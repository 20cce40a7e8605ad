"""Who annotated what."""

from dataclasses import dataclass

from nnunet_ramp.report.scans import Scans


@dataclass(frozen=True)
class Coverage:
    """How many of a source's cases know one structure, and in which way."""

    outlined: int
    model_labelled: int
    known_absent: int
    known_present: int


def coverage(scans: Scans) -> dict[str, dict[str, Coverage]]:
    """By structure, then by source."""
    found: dict[str, dict[str, Coverage]] = {name: {} for name in scans.scheme.outlines}
    for source, cases in scans.table.sources.items():
        records = [scans.table.cases[case] for case in cases]
        for name in found:
            found[name][source] = Coverage(
                outlined=sum(name in record.outlined and name in record.scored for record in records),
                model_labelled=sum(name in record.model_labelled for record in records),
                known_absent=sum(record.presence.get(name) is False for record in records),
                known_present=sum(
                    bool(record.presence.get(name)) and name not in record.annotated for record in records
                ),
            )
    return found
