from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from nnunet_ramp.annotation.table import AnnotationTable, CaseRecord
from nnunet_ramp.storage.dataset.splits import make_splits


def table_of(records):
    return AnnotationTable(cases={f"case{index:02d}": record for index, record in enumerate(records)})


@st.composite
def records(draw):
    annotated = draw(st.lists(st.sampled_from("xyz"), unique=True))
    subsets = st.lists(st.sampled_from(annotated), unique=True, max_size=1) if annotated else st.just([])
    return CaseRecord(
        source=draw(st.sampled_from("ab")),
        annotated=annotated,
        empty=draw(subsets),
        model_labelled=draw(subsets),
        patient=draw(st.none() | st.integers(0, 5)),
    )


@settings(max_examples=150)
@given(st.lists(records(), min_size=1, max_size=25))
def test_folds_keep_patients_apart_and_train_on_every_structure(given_records):
    table = table_of(given_records)
    splits = make_splits(table)
    everything = {name for record in given_records for name in record.marked}
    assert len(splits) <= 5
    assert max(Counter(case for split in splits for case in split["val"]).values(), default=1) == 1
    for split in splits:
        train, val = ([table.cases[case] for case in split[side]] for side in ("train", "val"))
        assert train
        assert val
        assert not set(split["train"]) & set(split["val"])
        assert all(record.can_validate for record in val)
        assert {name for record in train for name in record.marked} == everything
        assert {record.patient for record in train} & {record.patient for record in val} <= {None}


def test_each_fold_validates_its_share_of_each_structure():
    names = ["x"] * 5 + ["y"] * 10 + ["z"] * 20
    table = table_of([CaseRecord(source="a", annotated=[name]) for name in names])
    shares = [Counter(table.cases[case].annotated[0] for case in split["val"]) for split in make_splits(table)]
    assert shares == [{"x": 1, "y": 2, "z": 4}] * 5


def test_the_only_case_that_shows_a_structure_is_never_validated():
    healthy = [CaseRecord(source="a", annotated=["tumour"], empty=["tumour"])] * 3
    splits = make_splits(table_of([CaseRecord(source="a", annotated=["tumour"]), *healthy]))
    assert [split["val"] for split in splits] == [["case01"], ["case02"], ["case03"]]
