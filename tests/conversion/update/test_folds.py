from itertools import pairwise
from types import SimpleNamespace

from hypothesis import given, settings
from hypothesis import strategies as st

from nnunet_ramp.annotation.table import AnnotationTable, CaseRecord
from nnunet_ramp.conversion.update.folds import grown_splits
from nnunet_ramp.storage.dataset.history import History
from nnunet_ramp.storage.dataset.splits import make_splits

RECORDS = st.builds(
    CaseRecord,
    source=st.sampled_from("ab"),
    annotated=st.lists(st.sampled_from("xyz"), unique=True),
    patient=st.none() | st.none() | st.integers(0, 6),
)
TABLES = st.builds(AnnotationTable, cases=st.dictionaries(st.sampled_from("abcdefghijklmnop"), RECORDS, min_size=4))


@settings(max_examples=60)
@given(st.lists(TABLES, min_size=2, max_size=4))
def test_no_fold_ever_validates_a_case_that_it_has_trained_on(tables):
    """Cases come, go, return, gain and lose labels, and change their patient."""
    history, splits = History(), make_splits(tables[0])
    trained, ever = [set(split["train"]) for split in splits], set(tables[0].cases)
    for before, table in pairwise(tables):
        old = SimpleNamespace(table=before, splits=splits, splits_files=[])
        history = history.up_to(before, splits)
        after = history.joined(table, {})
        homes = {case: fold for fold, split in enumerate(splits) for case in split["val"]}
        splits, history = grown_splits(old, history, after, table, "xyz", []), after
        trained += [set(ever) for _ in splits[len(trained) :]]  # Fold `all` has seen them.
        assert len(splits) == len(trained) <= 5
        for fold, (split, seen) in enumerate(zip(splits, trained, strict=True)):
            seen.update(split["train"])
            patients = {table.patient_of(case) for case in seen & table.cases.keys()}
            assert patients.isdisjoint(map(table.patient_of, split["val"]))
            assert all(homes.get(case, fold) == fold and table.cases[case].can_validate for case in split["val"])
            taught = {name for case in split["train"] for name in table.cases[case].marked}
            assert taught == {name for record in table.cases.values() for name in record.marked}
        ever |= table.cases.keys()
