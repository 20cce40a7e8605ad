"""What users made survives `annotate`, `merge` and `complete`: their splits, their edits and their names."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nnunet_ramp import AnnotationTable, CaseRecord, OpenDataset, RampError, annotate, complete, inspect, merge
from nnunet_ramp.storage.dataset.splits import extend_splits, leaking_cases
from tests.support.phantoms import STRUCTURES, write_dataset
from tests.support.scan_files import HEART, LUNG, labels, noise, same, save, write_raw

pytestmark = pytest.mark.usefixtures("user_folder")

NAMES = [f"p{number:02d}" for number in range(20)]
SINGLE = [{"train": NAMES[4:], "val": NAMES[:4]}]


def with_splits(splits, place=None, name="Dataset001_A", cases=NAMES):
    folder = write_raw(name, {"heart": 1}, dict.fromkeys(cases, HEART))
    folder = place / name if place else folder
    folder.mkdir(exist_ok=True)
    (folder / "splits_final.json").write_text(json.dumps(splits))
    return folder


def prefixed(cases):
    return [f"A_{case}" for case in cases]


@pytest.mark.parametrize("place", ["raw", "preprocessed"])
def test_a_users_single_split_stays_as_it_is(workspace, place):
    with_splits(SINGLE, workspace / place)
    assert merge(1, 2).splits == [{"train": prefixed(NAMES[4:]), "val": prefixed(NAMES[:4])}]
    assert annotate(1, patient="{patient}").splits == SINGLE
    assert annotate(1, overwrite=True).splits == OpenDataset.find(1).splits == SINGLE


def test_new_cases_join_a_users_split_and_those_left_out_stay_out():
    folder = with_splits([{"train": NAMES[4:18], "val": NAMES[:4]}])
    assert "They do not use p18, p19" in annotate(1).summary
    save(folder / "imagesTr/new_0000.nrrd", noise(99))
    save(folder / "labelsTr/new.nrrd", HEART)
    (folder / "imagesTr/p00_0000.nrrd").unlink()
    assert annotate(1, overwrite=True).splits == [{"train": [*NAMES[4:18], "new"], "val": NAMES[1:4]}]


def test_merging_joins_splits_fold_by_fold():
    with_splits(SINGLE)
    with_splits([{"train": ["x"], "val": ["y"]}, {"train": ["y"], "val": ["x"]}], name="Dataset002_B", cases="xy")
    write_raw("Dataset003_C", {"heart": 1}, dict.fromkeys("abcde", HEART))
    first, second = merge([1, 2, 3], 4).splits
    assert (first["val"], second["val"]) == ([*prefixed(NAMES[:4]), "B_y", "C_a"], ["B_x", "C_b"])
    assert second["train"] == [*prefixed(NAMES[4:]), "B_y", "C_a", "C_c", "C_d", "C_e"]


def test_a_users_split_gives_way_only_where_it_parts_a_patient():
    folder = with_splits(SINGLE)
    save(folder / "imagesTr/p00_0000.nrrd", noise(100 + 7))
    result = annotate(1)
    assert result.splits == [{"train": [*NAMES[4:], "p00"], "val": NAMES[1:4]}]
    assert "trains on the patient of p00" in result.summary
    (folder / "splits_final.json").write_text(json.dumps(SINGLE))
    assert "part a patient's cases, and are replaced" in annotate(1, patient="p{patient}*", overwrite=True).summary


@given(st.lists(st.tuples(st.sampled_from([None, 3, 4, 5, 1, 2]), st.booleans()), max_size=12))
def test_cases_that_join_kept_splits_move_nobody_and_leak_nowhere(added):
    cases = {name: CaseRecord(source="s", annotated=["a"], patient=number) for number, name in enumerate("xy", 1)}
    free = {str(n): CaseRecord(source="s", annotated=["a"] * drawn, patient=p) for n, (p, drawn) in enumerate(added)}
    table, kept = AnnotationTable(cases=cases | free), [{"train": ["x"], "val": ["y"]}, {"train": ["y"], "val": ["x"]}]
    splits = extend_splits(table, [kept], free)
    assert [{side: [c for c in listed if c in cases] for side, listed in fold.items()} for fold in splits] == kept
    assert not any(leaking_cases(fold, table) for fold in splits)
    assert not set(splits[0]["val"]) & set(splits[1]["val"])
    assert all(case in fold["train"] + fold["val"] for fold in splits for case in free if free[case].annotated)


def test_a_completed_dataset_keeps_a_users_split(manual):
    cases = [f"clinic_{number}" for number in range(6)]
    (manual.preprocessed / "splits_final.json").write_text(json.dumps([{"train": cases[:3], "val": cases[3:]}]))
    assert OpenDataset.find(complete(501, 502).dataset).splits == [{"train": cases[:3], "val": ["clinic_3"]}]


@pytest.mark.parametrize(
    ("edited", "change"), [(HEART + 2 * LUNG, "y has gained lung"), (HEART * 0, "y has lost heart")]
)
def test_merge_stops_at_labels_that_no_longer_fit_the_table(edited, change):
    folder = write_raw("Dataset001_A", {"heart": 1, "lung": 2}, {"x": HEART + 2 * LUNG, "y": HEART})
    annotate(1, missing="unknown")
    save(folder / "labelsTr/y.nrrd", edited)
    with pytest.raises(RampError, match=f"{change}. Renew the table with: nnunet-ramp annotate 1 --overwrite"):
        merge(1, 2)
    annotate(1, missing="unknown", overwrite=True)
    same(labels(merge(1, 2), "A_y"), edited)


def test_a_corrected_outline_is_merged_as_it_is_now():
    folder = write_raw("Dataset001_A", {"heart": 1}, {"x": HEART})
    annotate(1)
    save(folder / "labelsTr/x.nrrd", LUNG)
    same(labels(merge(1, 2), "A_x"), LUNG)


def test_complete_stops_at_an_erased_outline(manual):
    save(manual.raw / "labelsTr/clinic_1.nii.gz", OpenDataset.find(501).labels("clinic_1").values * 0)
    with pytest.raises(RampError, match="clinic_1 has lost right_lung"):
        complete(501, 502)


def test_merge_asks_about_a_pair_and_its_sides():
    write_raw("Dataset001_A", {"lungs": 1}, {"x": HEART + LUNG})
    write_raw("Dataset002_B", {"left_lung": 1, "right_lung": 2}, {"x": HEART + 2 * LUNG})
    with pytest.raises(RampError, match=r"(?s)--region lungs=left_lung.*--region lungs=right_lung"):
        merge([1, 2], 3)
    merge([1, 2], 3, regions={"lungs": ["left_lung", "right_lung"]})
    same(OpenDataset.find(3).scheme.values["lungs"], (1, 2, 3))


def test_merge_and_inspect_notice_one_structure_under_two_names():
    write_raw("Dataset001_A", {"left_ball": 1}, {"x": HEART})
    write_raw("Dataset002_B", {"ball_left": 1}, {"x": HEART})
    with pytest.raises(RampError, match="left_ball and ball_left may be one structure"):
        merge([1, 2], 3)
    path = write_dataset(4, [STRUCTURES[:1], STRUCTURES[1:2], STRUCTURES[::2]]) / "dataset.json"
    path.write_text(path.read_text().replace("right_ball", "ball_left"))
    assert [problem for problem in inspect(4).problems if "left_ball and ball_left may be the same" in problem]
