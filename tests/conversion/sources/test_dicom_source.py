"""A raw export as a source. Every file has a name that tells nothing, and all lie in one folder."""

import csv
import gzip
import os
import re
import shutil
from functools import partial
from pathlib import Path
from uuid import uuid4

import numpy as np
import pydicom
import pytest

from nnunet_ramp.imaging.dicom.outline_files import item
from nnunet_ramp.imaging.dicom.rtstruct import write_rtstruct
from nnunet_ramp.imaging.dicom.series import open_series
from tests.support import scan_files
from tests.support.dicoms import radiograph, segmentation, series, write, write_patient
from tests.support.scan_files import (
    FLAT_HEART,
    HEART,
    LUNG,
    SHAPE,
    contents,
    labels,
    noise,
    pixels,
    same,
    save,
)

pytestmark = pytest.mark.usefixtures("user_folder")

# A channel of this name takes only MR series.
converted, refusal = (partial(own, channels=["MR"]) for own in (scan_files.converted, scan_files.refusal))

EXPORT = 'dicom = "export"\n'


def patient(name, seed, rois=None, **options):
    """An MR series of `noise(seed)`. Of the `rois`, 1 is the heart and 2 the lung."""
    options = {"modality": "MR", "patient": name, **options}
    return write_patient("export", noise(seed), None if rois is None else HEART + 2 * LUNG, rois, **options)


def outline_sets():
    headers = {path: pydicom.dcmread(path, stop_before_pixels=True) for path in Path("export").iterdir()}
    return {path: content for path, content in headers.items() if content.Modality == "RTSTRUCT"}


def case_of(result, seed):
    (case,) = (case for case in result.table.cases if np.array_equal(pixels(result, case), noise(seed)))
    return case


def id_in(message, words):
    return re.search(rf"([0-9a-f]{{12}})  [^\n]*{words}", message)[1]


def test_each_outline_set_finds_its_series_and_other_scans_are_unlabelled(workspace):
    patient("SECRET-1", 1, {"Heart": 1, "Lung_L": 2, "Couch": 2})
    patient("SECRET-1", 2, SeriesDescription="plain")
    patient("SECRET-1", 3, SeriesDescription="", ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])
    patient("SECRET-2", 4, {"lt lung": 2}, SeriesDescription="after scout")
    patient("SECRET-3", 5)
    patient("SECRET-3", 6, SeriesDescription="AAHead_Scout")
    patient("SECRET-3", 7, modality="CT")
    result = converted(EXPORT + 'map = { heart = "heart", lung = ["Lung_L", "Lt Lung"] }', ["heart", "lung"])
    assert len(result.table.cases) == 3
    for seed, annotated, expected in ((1, ("heart", "lung"), HEART + 2 * LUNG), (4, ("lung",), 2 * LUNG), (5, (), 0)):
        assert result.table.cases[case_of(result, seed)].annotated == annotated
        same(labels(result, case_of(result, seed)), expected)
    assert "beside an outlined or a chosen one, left out (a): MR 'plain' (1)" in result.summary
    assert "does not give, left out: Couch" in result.summary
    for path, content in contents(workspace).items():
        assert (
            b"secret"
            not in str(path).lower().encode() + (gzip.decompress(content) if path.suffix == ".gz" else content).lower()
        )


def test_names_stay_when_the_export_grows_or_moves_and_the_key_leads_to_the_files():
    slices = patient("p5", 1, {"heart": 1})
    (drawn,) = outline_sets()
    first = converted(EXPORT)
    (name,) = first.table.cases
    with (first.dataset.raw / "case_key.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert {row["case"] for row in rows} == {name}
    assert [row["file"] for row in rows if row["content"] == "outlines"] == [str(drawn.absolute())]
    found = {pydicom.dcmread(row["file"]).SOPInstanceUID for row in rows if row["content"] == "MR"}
    assert found == {content.SOPInstanceUID for content in slices}

    shutil.copytree("export", "again")
    shutil.move("again", "export/sent twice")
    patient("p1", 2, {"heart": 1})
    patient("p5", 3, {"heart": 1}, StudyInstanceUID="1.2.3", FrameOfReferenceUID="1.2.4")
    second = converted(EXPORT, dataset_id=502)
    assert case_of(second, 1) == name
    assert [second.table.cases[case_of(second, seed)].patient for seed in (1, 2, 3)] == [1, None, 1]


@pytest.mark.parametrize("answer", ['series = {{ description = "*VENOUS" }}', 'use = "{venous}"', 'skip = ["{other}"]'])
def test_between_two_series_it_asks(answer):
    patient("p1", 1, {"heart": 1}, SeriesDescription="Late venous")
    patient("p2", 2, SeriesDescription="arterial")
    patient("p2", 3, SeriesDescription="portal venous")
    message = refusal(EXPORT)
    assert "2 series of one patient fit the channel MR" in message
    result = converted(EXPORT + answer.format(venous=id_in(message, "portal"), other=id_in(message, "arterial")))
    assert set(result.table.cases) == {case_of(result, 1), case_of(result, 3)}


@pytest.mark.parametrize(
    "answer",
    ["outlines = {{ newest = true }}", "outlines.approved = true", 'outlines.label = "fin*"', 'use = ["{final}"]'],
)
def test_between_two_outline_sets_it_asks(answer):
    patient("p1", 1, {"heart": 1, "lung": 2})
    ((path, content),) = outline_sets().items()
    content.StructureSetLabel, content.StructureSetDate = "final", "20200202"
    write(path, content)
    content.update({"StructureSetLabel": "draft", "StructureSetDate": "20200101", "ApprovalStatus": "UNAPPROVED"})
    content.StructureSetROISequence[0].ROIName, content.StructureSetROISequence[1].ROIName = "x", "Heart"
    write("export/other", content)
    message = refusal(EXPORT)
    assert "2 outline sets of series" in message
    result = converted(EXPORT + answer.format(final=id_in(message, "'final'")))
    same(labels(result, case_of(result, 1)), HEART)


def test_sets_that_outline_different_things_are_all_taken():
    slices = patient("p1", 1, {"heart": 1})
    write("export/seg", segmentation(slices, {"Lung": LUNG}))
    result = converted(EXPORT, ["heart", "lung"])
    same(labels(result, case_of(result, 1)), HEART + 2 * LUNG)


def test_a_set_whose_series_is_missing_is_not_laid_on_another_unasked():
    patient("p1", 1, {"heart": 1})
    for path in set(Path("export").iterdir()) - outline_sets().keys():
        path.unlink()
    patient("p1", 2)
    assert "pair_by_frame = true" in refusal(EXPORT)
    result = converted(EXPORT + "pair_by_frame = true")
    same(labels(result, case_of(result, 2)), HEART)


def test_a_models_own_outlines_are_no_labels_until_somebody_says_so():
    patient("p1", 1)
    write_rtstruct(Path("export/predicted"), HEART, {"heart": [1]}, open_series(Path("export")))
    patient("p2", 2, {"heart": 1})
    result = converted(EXPORT)
    assert result.table.cases[case_of(result, 1)].annotated == ()
    predicted = re.search("a model predicted, left out: (\\w+)", result.summary)[1]
    result = converted(EXPORT + f'use = "{predicted}"', dataset_id=502)
    same(labels(result, case_of(result, 1)), HEART)


@pytest.mark.parametrize(("setting", "patients"), [("", [1, 1, 1]), ("study", [None] * 3), ("folder", [1, 1, None])])
def test_patients_that_share_an_anonymisers_id_can_be_told_apart(setting, patients):
    for seed, folder in enumerate(("a/first", "a/second", "b")):
        ids = {"StudyInstanceUID": f"1.{seed}", "FrameOfReferenceUID": f"2.{seed}"}
        write_patient(f"export/{folder}", noise(seed), HEART, {"heart": 1}, patient="anon", modality="MR", **ids)
    result = converted(EXPORT + (setting and f'patient = "{setting}"'))
    assert [result.table.cases[case_of(result, seed)].patient for seed in range(3)] == patients


def test_an_enhanced_file_with_two_echoes_gives_two_channels():
    slices = series(np.concatenate([noise(1), noise(2)]), Modality="MR")
    content = slices[0]
    content.PerFrameFunctionalGroupsSequence = [
        item(
            PlanePositionSequence=[item(ImagePositionPatient=slices[index // 2].ImagePositionPatient)],
            MREchoSequence=[item(EffectiveEchoTime=9.0 - 5 * (index % 2))],
        )
        for index in range(len(slices))
    ]
    content.set_pixel_data(np.stack([noise(2), noise(1)], axis=1).reshape(-1, *SHAPE[1:]), "MONOCHROME2", 16)
    write("export/both", content)
    save("both.nii", HEART)
    result = converted('images = "export/{case}"\nmasks = { heart = "{case}.nii" }', channels=["one", "two"])
    same([pixels(result, "a_both", channel) for channel in range(2)], [noise(1), noise(2)])


def test_a_wildcard_joins_what_it_fits_and_respects_separators():
    patient("p1", 1, {"GTVp": 1, "gtv_n1": 2})
    patient("p2", 2, {"GTV": 1, "Kidney L": 2})
    patient("p3", 3, {"Canal": 2, "GTV 2": 1})
    result = converted(EXPORT + 'map = { gtv = "GTV*", left = "*_L" }', ["gtv", "left"])
    for seed, expected in ((1, HEART + LUNG), (2, HEART + 2 * LUNG), (3, HEART)):
        same(labels(result, case_of(result, seed)), expected)
    assert "fit GTV*: GTV, GTV 2, GTVp, gtv_n1" in result.summary


def test_a_tumour_outlined_on_the_pet_lands_on_the_ct():
    write_patient("export", noise(1), patient="p1")
    coarse = {"patient": "p1", "modality": "PT", "spacing": (1.6, 2.2, 6), "origin": (-11.6, 31.05, 102.5)}
    tumour = np.zeros((4, 10, 12), np.uint8)
    tumour[1:3, 2:5, 3:9] = 1
    write_patient("export", 1 + 7 * tumour, tumour, {"gtv": 1}, CorrectedImage=["ATTN", "DECY"], **coarse)
    write_patient("export", 1 + tumour, CorrectedImage="DECY", **coarse)
    result = converted(EXPORT, ["gtv"], channels=["CT", "PET"])
    case = case_of(result, 1)
    same(labels(result, case), np.kron(tumour, np.ones((2, 2, 2))))
    assert (pixels(result, case, 1).shape, pixels(result, case, 1).max()) == (SHAPE, 8)


def test_mr_channels_are_found_by_their_names():
    patient("p1", 1, SeriesDescription="Ax T2 FLAIR")
    patient("p1", 2, SeriesDescription="t2_tse")
    patient("p1", 3, {"heart": 1}, SeriesDescription="t1_mprage")
    result = converted(EXPORT, channels=["T1", "T2", "FLAIR"])
    for channel, seed in enumerate((3, 2, 1)):
        same(pixels(result, case_of(result, 3), channel), noise(seed))


@pytest.mark.parametrize("where", [EXPORT, 'images = "{case}t"\nlabels = "{case}.dcm"\n'])
@pytest.mark.parametrize(
    ("first", "second", "choice"),
    [
        ({"EchoTime": 2.3}, {"EchoTime": 11.5}, "echo = 2"),
        (
            {"ImageType": ["ORIGINAL", "PRIMARY", "M"]},
            {"ImageType": ["DERIVED", "PRIMARY", "P"]},
            'image_type = "phase"',
        ),
    ],
)
def test_two_images_in_one_series_are_channels_or_are_chosen(where, first, second, choice):
    slices = patient("p1", 1, {"heart": 1}, **first)
    shutil.copy(*outline_sets(), "expor.dcm")
    patient("p1", 2, SeriesInstanceUID=slices[0].SeriesInstanceUID, **second)
    assert "series" in refusal(where)
    both = converted(where, channels=["one", "two"])
    same(pixels(both, case_of(both, 1), 1), noise(2))
    chosen = converted(where + f"series = {{ {choice} }}", dataset_id=502)
    same(labels(chosen, case_of(chosen, 2)), HEART)


def test_each_radiograph_is_a_case_and_gets_its_own_segmentation():
    views = [
        radiograph(noise(seed, (20, 24), np.uint16), SeriesInstanceUID="1.2.3", InstanceNumber=1) for seed in (1, 2)
    ]
    for view in views:
        view.PatientOrientation = ["L", "F"]
        write(f"export/{uuid4().hex}", view)
    write("export/seg", segmentation(views[1:], {"heart": FLAT_HEART[None]}))
    result = converted(EXPORT, channels=["XR"])
    by_view = {int(np.array_equal(pixels(result, case), views[1].pixel_array)): case for case in result.table.cases}
    assert not labels(result, by_view[0]).any()
    same(labels(result, by_view[1]), FLAT_HEART)


def test_a_truncated_slice_stops_its_series_and_other_damage_is_listed():
    patient("p1", 1, {"heart": 1})
    Path("export/lost").touch()
    for index, content in enumerate(series(noise(2), Modality="MR")):
        write(f"export/{index}", content)
    os.truncate("export/7", Path("export/7").stat().st_size - 10)
    message = refusal(EXPORT)
    assert "export/7 is a truncated DICOM image" in message
    result = converted(EXPORT + f"skip = {re.search(r'add (.+) to', message)[1]}")
    assert len(result.table.cases) == 1
    assert re.search("cannot be read, left out: .*lost", result.summary)


def test_a_presence_table_may_name_patients_by_ids_that_are_not_copied():
    patient("SECRET-1", 1, {"heart": 1})
    patient("SECRET-2", 2)
    Path("presence.csv").write_text("case,heart\nSECRET-2,no\nSECRET-9,yes\n")
    result = converted(EXPORT, top='presence = "presence.csv"')
    assert result.table.cases[case_of(result, 2)].presence == {"heart": False}
    assert "SECRET" not in result.summary


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ('dicom = "nowhere"', "There is no folder"),
        (EXPORT + 'series = { modality = "CT" }', "It holds: MR ''"),
        (EXPORT + 'series = { descripton = "x" }', "Did you mean 'description'?"),
        (EXPORT + "series = [{ echo = 1 }, { echo = 2 }]", "2 `series` for 1 channels"),
        (EXPORT + 'map = { heart = "Hart" }', "They have: 'heart'"),
        (EXPORT + 'labels = "{case}.dcm"', "Remove `masks` and `labels`"),
        ('images = "{case}.nii"\nuse = "abc"', "for a source with `dicom`"),
    ],
)
def test_a_faulty_source_says_what_to_do(body, cause):
    patient("p1", 1, {"heart": 1})
    save("1.nii", noise())
    assert cause in refusal(body)
