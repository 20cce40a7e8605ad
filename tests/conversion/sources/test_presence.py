import csv
import re
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pytest
import SimpleITK as sitk
from hypothesis import example, given
from hypothesis import strategies as st

from nnunet_ramp.conversion.sources.presence_table import read_presence
from nnunet_ramp.errors import Faults, RampError
from nnunet_ramp.report.dataset.inspect import inspect
from tests.support.scan_files import HEART, LUNG, as_nnunet_reads, converted, noise, refusal, save, tilted, volume

pytestmark = pytest.mark.usefixtures("user_folder")

CASES = {"a_007": ("a", "007"), "a_12": ("a", "12"), "a_Zoe": ("a", "Zoë")}
EXPECTED = {
    "a_007": {"heart": True, "left_lung": False},
    "a_12": {"heart": None, "left_lung": range(11, 40)},
    "a_Zoe": {"heart": False, "left_lung": True},
}
BODY = 'images = "{case}/ct.nii.gz"\nmasks = "{case}/{structure}.nii.gz"\n'
TOP = 'presence = "presence.csv"'


def read(path, cases=CASES):
    faults = Faults()
    cells = read_presence(Path(path), ["heart", "left_lung"], cases, faults, [])
    faults.raise_any()
    return cells


@given(
    delimiter=st.sampled_from([",", ";", "\t", ", "]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    newline=st.sampled_from(["\n", "\r\n", "\r", "\n\n"]),
    title=st.sampled_from(["", "Weak labels, März; heart study\n\n", "sep=;\n"]),
    words=st.sampled_from(
        [("1", "0"), ("TRUE", "FALSE"), ("y", "N"), ("Yes", "no"), ("1.0", "0.0"), ("WAHR", "FALSCH")]
    ),
    header=st.sampled_from(
        [("case", "heart", "left_lung"), ("Patient", "HEART", "Left Lung"), ("", "Heart", "left-lung")]
    ),
    first=st.sampled_from(["007", "7", "7.0", "a_007", "007.nii.gz"]),
    slices=st.sampled_from(["12..40", "12 .. 40", "12-40", "12…40"]),
    order=st.permutations(range(3)),
    quote=st.sampled_from(["", '"']),
)
def test_a_table_means_the_same_however_it_was_saved(
    delimiter, encoding, newline, title, words, header, first, slices, order, quote
):
    yes, no = words
    rows = [header, (first, yes, no), ("", "", ""), ("12", "", slices), ("Zoë", no, yes)]
    lines = [delimiter.join(quote + row[column] + quote for column in order) for row in rows]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "t.csv").write_bytes((title + newline.join(lines)).encode(encoding))
        assert read(f"{folder}/t.csv") == EXPECTED


@given(st.text(alphabet='yno01.-"é\0 ', max_size=5))
@example("1..0")
@example("0..1")
@example("1..10")
@example("no")
@example("yo")
def test_a_cell_is_read_as_written_or_refused_by_name(cell):
    words = {"": None, "y": True, "1": True, "n": False, "no": False, "0": False}
    words |= {f"{digit}.{'0' * zeros}": bool(digit) for digit in (0, 1) for zeros in (1, 2, 3)}
    meant = cell.replace("\0", "").strip()  # NUL is padding.
    ends = re.fullmatch(r"(\d+) *(?:\.\.+|-) *(\d+)", meant)
    with tempfile.TemporaryDirectory() as folder:
        with Path(folder, "t.csv").open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([("case", "heart"), ("007", "no"), ("12", cell)])
        if meant in words:
            assert read(f"{folder}/t.csv") == {"a_007": {"heart": False}, "a_12": {"heart": words[meant]}}
        elif ends and 1 <= int(ends[1]) <= int(ends[2]):
            assert read(f"{folder}/t.csv")["a_12"] == {"heart": range(int(ends[1]) - 1, int(ends[2]))}
        else:
            with pytest.raises(RampError, match=r"t\.csv"):
                read(f"{folder}/t.csv")


def test_padding_with_nul_does_not_hide_a_case():
    Path("t.csv").write_text("case,heart\n12\0\0,yes\n007,no\0\n")
    assert read("t.csv") == {"a_12": {"heart": True}, "a_007": {"heart": False}}


def workbook(*rows, merged=()):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    for cells in merged:
        book.active.merge_cells(cells)
    book.save("t.xlsx")
    return "t.xlsx"


def test_a_merged_cell_counts_for_all_that_it_covers():
    rows = [["Study"], ["case", "heart", "left_lung"], ["007", "no"], ["12", "yes", "1..4"], ["Zoë"]]
    assert read(workbook(*rows, merged=["A1:C1", "B3:C3", "B4:B5"])) == {
        "a_007": {"heart": False, "left_lung": False},
        "a_12": {"heart": True, "left_lung": range(4)},
        "a_Zoe": {"heart": True, "left_lung": None},
    }


@pytest.mark.parametrize(
    ("stored", "calculated", "expected"),
    [
        ("><f>X1</f><v/>", False, RampError),
        ("><f>X1</f><v>0</v>", False, RampError),
        ("><f>X1</f><v>0</v>", True, False),
        (' t="str"><f>X1</f><v>yes</v>', True, True),
        (' t="str"><f>X1</f><v></v>', True, None),
    ],
)
def test_a_formula_counts_only_if_its_result_is_stored(stored, calculated, expected):
    path = workbook(["case", "heart", "sum"], ["12", "=X1", "=X2"])
    with zipfile.ZipFile(path) as source, zipfile.ZipFile("saved.xlsx", "w") as saved:
        for name in source.namelist():
            text = re.sub(r'(<c r="B2").*?(</c>)', rf"\1{stored}\2", source.read(name).decode())
            saved.writestr(name, text.replace('fullCalcOnLoad="1"', "") if calculated else text)
    if expected is RampError:
        with pytest.raises(RampError, match="formulas with no stored result"):
            read("saved.xlsx")
    else:
        assert read("saved.xlsx") == {"a_12": {"heart": expected}}


def test_a_workbook_is_read_from_the_sheet_that_holds_the_table():
    book = openpyxl.Workbook()
    book.active.append(["Read me"])
    sheet = book.create_sheet()
    rows = [
        ["Study"],
        [],
        ["No.", "Case", "Heart", "Left lung", "Notes"],
        [12, 7, True, 0, "ok"],
        [7, 12.0, None, "12..40"],
    ]
    for row in [*rows, [3, "Zoë", "no", 1]]:
        sheet.append(row)
    book.save("t.xlsx")
    assert read("t.xlsx") == EXPECTED


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("case,heart\n12,maybe", "row 2, heart: 'maybe'"),
        ("case,heart\n12,7", "12..12"),
        ("case,heart\n12,0..4", "count from 1"),
        ("case,heart\n12,9..4", "lower number"),
        ("case,heart\n12,2024-03-12", "date"),
        ("case,heart\n12,yes\na_12,no", "contradicts"),
        ("case,heart,Heart\n12,1,0", "two columns"),
        ("case,heart,left_lugn\n12,1,0", "Rename it to 'left_lung'"),
        ("case,heart\n12,1,0", "more cells"),
        ("case,liver\n12,1", "no header row"),
        ("case,heart\nnobody,1", "No row"),
        ("case,heart\n", "No row"),
        ("row,patient,heart\n7,12,1", "Head that column 'case'"),
    ],
)
def test_an_unclear_table_names_the_cause(text, cause):
    Path("t.csv").write_text(text)
    with pytest.raises(RampError, match=cause):
        read("t.csv")


def test_a_name_that_fits_two_cases_needs_its_source():
    cases = {"a_007": ("a", "007"), "b_7": ("b", "7")}
    Path("t.csv").write_text("case,heart\n7,1")
    with pytest.raises(RampError, match="a_007 or b_7"):
        read("t.csv", cases)
    Path("t.csv").write_text("source,case,heart\nA,7,1\nb,7,0")
    assert read("t.csv", cases) == {"a_007": {"heart": True}, "b_7": {"heart": False}}


@pytest.fixture
def cases():
    for case in "123":
        save(f"{case}/ct.nii.gz", noise(int(case)))
    save("1/heart.nii.gz", HEART)
    save("1/lung.nii.gz", LUNG)
    save("2/heart.nii.gz", HEART * 0)


def test_weak_labels_reach_the_table(cases):
    Path("presence.csv").write_text("case,heart,lung\n1,2..4,y\n2,n,\n3,n,y\n4,y,y")
    result = converted(BODY, ["heart", "lung"], TOP)
    second, third = result.table.cases["a_2"], result.table.cases["a_3"]
    assert (second.annotated, second.presence, second.can_validate) == (("heart",), {"heart": False}, True)
    assert (third.annotated, third.presence, third.can_validate) == (("heart",), {"heart": False, "lung": True}, False)
    assert "name no case, left out: '4' (row 5)" in result.summary


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("1,no", "says absent, but its mask marks it"),
        ("1,3..8", "fewer slices than its mask marks"),
        ("2,yes", "says present, but its mask is empty"),
        ("3,2..9", "the image has 8"),
    ],
)
def test_a_weak_label_that_contradicts_the_files_is_an_error(cases, row, cause):
    Path("presence.csv").write_text(f"case,heart\n{row}")
    assert cause in refusal(BODY + 'empty = "absent"', top=TOP)


@pytest.mark.parametrize("oblique", [False, True])
def test_a_slice_range_follows_its_slices_through_every_reorientation(oblique):
    codes = ["LPS", "LPI", "RAI", "PIL", "SRA", "ILP"]
    direction = tilted(40) if oblique else None
    save("0/ct.nii.gz", volume(noise(), direction))
    save("0/heart.nii.gz", volume(HEART, direction))
    for code in codes:
        image = sitk.DICOMOrient(volume(noise(), direction), code)
        image[:, :, 1:3] = 1000
        save(f"{code}/ct.nii.gz", image)
    Path("presence.csv").write_text("case,heart\n" + "".join(f"{code},2..3\n" for code in codes))
    first = converted(BODY, top=TOP)
    again = converted("nnunet = 501", dataset_id=502)
    for result, prefix in ((first, "a_"), (again, "a_a_")):
        for code in codes:
            seen, _ = as_nnunet_reads(result, result.dataset.raw / f"imagesTr/{prefix}{code}_0000.nii.gz")
            slices = result.table.cases[prefix + code].presence["heart"]
            bright = (np.moveaxis(seen, slices.axis, 0) == 1000).all(axis=(1, 2))
            assert np.flatnonzero(bright).tolist() == [slices.start, slices.stop - 1]
            assert (len(bright) - slices.stop if slices.from_end else slices.start) == 1


def test_inspect_numbers_the_ends_of_a_range_as_the_table_does():
    scan = np.broadcast_to(np.arange(1, 9, dtype=np.int16)[:, None, None] * 10, HEART.shape)
    save("1/ct.nii.gz", volume(scan, np.diag([1, 1, -1])))
    save("2/ct.nii.gz", noise())
    save("2/heart.nii.gz", HEART)
    Path("presence.csv").write_text("case,heart\n1,2..4\n")
    result = converted(BODY, top=TOP)
    inspection = inspect(501)
    (ends,) = inspection.ranges
    captions = ["Slice 1: absent", "Slice 2: present", "Slice 4: present", "Slice 5: absent"]
    assert [picture.caption for picture in ends.pictures] == captions
    seen, _ = as_nnunet_reads(result, result.dataset.raw / "imagesTr/a_1_0000.nii.gz")
    assert seen[ends.indices, 0, 0].tolist() == [10, 20, 40, 50]
    assert "2..4 (3 slices)" in inspection.path.read_text()
