"""Which validation cases stock nnU-Net's model selection may see."""

from collections.abc import Collection

from nnunet_ramp.annotation.table import AnnotationTable


def stock_may_score(
    table: AnnotationTable, structures: Collection[str], validation: Collection[str], never_validated: Collection[str]
) -> set[str]:
    """The cases of one fold's `validation` whose predictions go into its `validation` folder.

    Stock scores all that lies there on every structure, so only fully annotated cases may. They must also hold every
    structure between them: on cases that lack an organ, stock prefers a model that never predicts it, and adopts
    postprocessing that deletes it. With no case to see, stock stops.
    """

    def complete(case: str) -> bool:
        return set(table.cases[case].scored) >= set(structures)

    shown = set(filter(complete, validation))
    validated = table.cases.keys() - set(never_validated)
    # In a fully annotated cross-validation, a fold without a rare structure still counts its false positives.
    witnesses = validated if all(map(complete, validated)) else shown
    held = {name for case in witnesses for name in table.cases[case].marked}
    return shown if held >= set(structures) else set()
