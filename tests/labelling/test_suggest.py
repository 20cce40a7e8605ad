"""Which pairs `suggest` names."""

import csv
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nnunet_ramp import AnnotationTable, CaseRecord, RampError, annotate, suggest
from nnunet_ramp.annotation.labels import LabelScheme
from nnunet_ramp.labelling.spreading import open_pairs, spread_pairs
from tests.support import dicoms
from tests.support.scan_files import HEART, LUNG, converted, noise, save, write_raw
from tests.support.workspace import ramp

SCHEME = LabelScheme({"a": (1,), "b": (2,), "c": (3,)})


def table_of(**records):
    return AnnotationTable(cases={case: CaseRecord(**{"source": "s", **own}) for case, own in records.items()})


def test_a_pair_is_open_unless_a_person_outlined_it_or_it_is_known_to_be_absent():
    table = table_of(
        drawn={"annotated": ["liver", "tumour"], "empty": ["tumour"]},
        filled={"annotated": ["liver", "tumour"], "model_labelled": ["tumour"], "empty": ["tumour"]},
        weak={"annotated": ["tumour"], "presence": {"liver": True, "tumour": False}},
        no_liver={"annotated": ["liver"], "presence": {"liver": False}},
    )
    scheme = LabelScheme({"liver": (1, 2), "tumour": (2,)})
    assert open_pairs(table, scheme) == [("filled", "tumour"), ("weak", "liver")]


def test_a_union_leaves_its_parts_open_unless_it_is_absent():
    table = table_of(
        joined={"annotated": ["ab", "c"]},
        half={"annotated": ["a", "ab", "c"]},
        empty={"annotated": ["ab"], "empty": ["ab"]},
    )
    scheme = LabelScheme(SCHEME.values, unions={"ab": ("a", "b")})
    assert open_pairs(table, scheme) == [("empty", "c"), ("half", "b"), ("joined", "a"), ("joined", "b")]


@given(st.lists(st.tuples(st.sampled_from("st"), st.sets(st.sampled_from("abc"))), max_size=12), st.integers(1, 20))
def test_no_source_and_structure_is_served_while_one_with_fewer_outlines_waits(cases, count):
    table = table_of(**{f"c{n}": {"source": source, "annotated": names} for n, (source, names) in enumerate(cases)})
    candidates = open_pairs(table, SCHEME)
    chosen = spread_pairs(table, candidates, count, per_case=1)
    assert len(set(spread_pairs(table, candidates, count))) == len(chosen)
    assert len(set(chosen)) == len(chosen) == min(count, len(candidates))
    served, waiting = (
        [(table.cases[case].source, name) for case, name in pairs] for pairs in (chosen, set(candidates) - set(chosen))
    )
    outlines = Counter((source, name) for source, names in cases for name in names) + Counter(served)
    assert all(outlines[one] <= outlines[other] + 1 for one in served for other in waiting)


def test_cases_come_whole_and_every_patient_before_any_comes_twice():
    table = table_of(**{f"c{n}": {"annotated": [], "patient": n // 4} for n in range(24)})
    chosen = spread_pairs(table, open_pairs(table, SCHEME), 18)
    assert chosen == [(case, name) for case, _ in chosen[::3] for name in "abc"]
    assert sorted(table.patient_of(case) for case, _ in chosen[::3]) == list(range(6))


def test_a_case_brings_at_most_three_structures_and_no_common_one():
    many = LabelScheme({name: (value,) for value, name in enumerate("abcdefg", 1)})
    table = table_of(**{f"c{n}": {"annotated": ["a"] * (n < 20)} for n in range(30)})
    chosen = spread_pairs(table, open_pairs(table, many), 6)
    assert sorted(name for _, name in chosen) == list("bcdefg")
    assert list(Counter(case for case, _ in chosen).values()) == [3, 3]
    assert {name for _, name in spread_pairs(table, open_pairs(table, SCHEME), 6)} == {"b", "c"}


@pytest.fixture
def two_hospitals(user_folder):
    for number in range(4):
        save(f"a/{number}.nii.gz", noise(number))
        save(f"a_masks/{number}.nii.gz", LUNG)
        outlines = (HEART, {"heart": 1}) if number < 2 else ()
        dicoms.write_patient(f"export/{number}", noise(10 + number), *outlines, patient=f"p{number}")
    body = 'images = "a/{case}.nii.gz"\nmasks = { lung = "a_masks/{case}.nii.gz" }\n[sources.b]\ndicom = "export"'
    return converted(body, ["heart", "lung"])


def test_the_command_names_each_pair_with_its_reason_and_its_original(two_hospitals):
    printed = ramp("suggest", 501, "-n", 4, "-o", "next.csv")
    with open("next.csv", encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert [f"{row['source']} {row['structure']}" for row in rows] == ["a heart", "b lung", "b heart", "a heart"]
    assert rows[1]["case"] == rows[2]["case"]
    assert rows[0]["reason"] == "heart is outlined in 0 of the 4 cases of a and in 2 elsewhere"
    assert Path(rows[0]["original"]) == Path(f"a/{rows[0]['case'][2:]}.nii.gz").absolute()
    assert rows[1]["reason"].endswith("this patient has no outline yet")
    assert any(rows[1]["original"].startswith(str(Path(f"export/{number}").absolute())) for number in (2, 3))
    assert all(row[column] in printed for row in rows for column in ("case", "reason", "original"))
    assert "4 of 10 open pairs" in printed
    assert "case_key.csv" in printed
    assert dicoms.PATIENT_NAME not in printed

    longer = suggest(501, 99)
    assert [pair.case for pair in longer.pairs[:4]] == [row["case"] for row in rows]
    assert repr(longer) == "<Suggestions Dataset501_Test: 10 of 10 pairs>"
    assert {(own.source, own.structure) for own in suggest(501, structures="heart", sources="b").pairs} == {
        ("b", "heart")
    }
    assert "Nothing is left" in ramp("suggest", 501, "--structure", "lung", "--source", "a")


def test_bad_options_are_refused(two_hospitals):
    for options, message in {
        ("-n", 0): "one pair or more",
        ("-o", "sources.toml"): "Name a .csv file",
        ("-o", "nowhere/next.csv"): "a folder that exists",
        ("--structure", "haert"): "Did you mean 'heart'",
        ("--format", "nifty"): "Did you mean 'nifti'",
        ("--drafts",): "There is no trained model",
    }.items():
        assert message in ramp("suggest", 501, *options, status=2)
    assert not Path("drafts").exists()


def test_a_dataset_without_a_sources_file_gets_a_list_but_no_drafts(user_folder):
    folder = write_raw("Dataset007_Old", {"heart": 1, "lung": 2}, {"x": HEART, "y": HEART + 2 * LUNG})
    annotate(7, missing="unknown")
    (pair,) = suggest(7).pairs
    assert (pair.case, pair.structure, pair.original) == ("x", "lung", str(folder / "imagesTr/x_0000.nrrd"))
    with pytest.raises(RampError, match="nnunet = 7"):
        suggest(7, drafts=True)
