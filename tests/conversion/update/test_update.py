import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from nnunet_ramp import annotate, convert
from nnunet_ramp.conversion.update.ledger import LEDGER_FILE
from nnunet_ramp.errors import RampError
from nnunet_ramp.storage.dataset import versions
from nnunet_ramp.storage.dataset.history import HISTORY_FILE
from tests.support import dicoms
from tests.support.scan_files import (
    FLAT_HEART,
    FLAT_LUNG,
    HEART,
    LUNG,
    contents,
    converted,
    dataset_json,
    labels,
    noise,
    same,
    save,
    write_raw,
)
from tests.support.workspace import ramp

pytestmark = pytest.mark.usefixtures("user_folder")
BODY = 'images = "{patient}/{case}.png"\nmasks = "{patient}/{case}/{structure}.png"'
SMALLER = FLAT_HEART * (np.arange(24) < 9)


def scan(number, patient=None, **masks):
    folder = Path(f"p{number if patient is None else patient}")
    save(folder / f"{number}.png", noise(number, FLAT_HEART.shape, np.uint8))
    for name, mask in masks.items():
        save(folder / str(number) / f"{name}.png", np.uint8(mask * 255))


def update(structures=("heart",), top="", body=BODY, **options):
    return converted(body, structures, top, update=True, **options)


def fold_of(result):
    return {case: fold for fold, split in enumerate(result.splits) for case in split["val"]}


@pytest.fixture
def first(user_folder):
    for number in range(6):
        scan(number, heart=FLAT_HEART)
    scan(6)
    return converted(BODY)


def test_only_new_and_changed_cases_are_converted_and_all_keep_their_folds(first):
    (first.dataset.raw / "imagesTs").mkdir()
    (first.dataset.raw / "imagesTs" / "mine.txt").write_text("mine")
    scan(0, heart=SMALLER)
    scan(1, heart=FLAT_HEART)  # Saved again, with the same content.
    scan(6, heart=FLAT_HEART)
    scan(7, heart=FLAT_HEART)
    scan(8, patient=2, heart=FLAT_HEART)
    before = contents(os.environ["nnUNet_raw"])
    assert "Added (2): a_7, a_8" in ramp("convert", "sources.toml", "-d", 501, "--update", "--dry-run")
    assert contents(os.environ["nnUNet_raw"]) == before

    result = update()
    assert (result.changes.changed, result.changes.converted) == (("a_0", "a_6"), ("a_0", "a_6", "a_7", "a_8"))
    same(labels(result, "a_0"), SMALLER)
    assert fold_of(result) == fold_of(first) | {"a_7": 1, "a_8": fold_of(first)["a_2"]}
    assert "never validated, as every fold has trained on their patient: a_6" in result.summary
    assert (result.dataset.raw / "imagesTs" / "mine.txt").read_text() == "mine"
    assert len(list(result.dataset.raw.parent.glob("replaced/*/*/labelsTr/*"))) == 7

    fresh = converted(BODY, dataset_id=502)
    assert fresh.table == result.table
    assert dataset_json(result) == dataset_json(fresh) | {"ramp_version": 2}
    assert "is up to date" in ramp("convert", "sources.toml", "-d", 501, "--update")
    assert dataset_json(result)["ramp_version"] == 2


def test_a_patient_who_vanishes_and_returns_with_another_scan_keeps_their_fold(first):
    shutil.rmtree("p3")
    for number in (10, 11):
        scan(number, heart=FLAT_HEART)
    result = update()
    assert result.changes.removed == ("a_3",)
    assert not list(result.dataset.raw.glob("*/a_3*"))
    scan(12, patient=3, heart=FLAT_HEART)
    scan(13, patient=6, heart=FLAT_HEART)
    folds = fold_of(update())
    assert folds["a_12"] == fold_of(first)["a_3"]
    assert "a_13" not in folds


def test_two_patients_who_turn_out_to_be_one_are_no_longer_validated(first):
    shutil.move("p1/1.png", "p2")
    shutil.move("p1/1", "p2")
    scan(7, heart=FLAT_HEART)
    result = update()
    assert all({"a_1", "a_2"} <= set(split["train"]) for split in result.splits)
    assert f"Fold {fold_of(first)['a_2']} has no case left" in result.summary
    assert result.changes.converted == ("a_7",)


def test_a_new_structure_takes_the_next_value_and_every_fold_trains_on_it(first):
    scan(0, lung=FLAT_LUNG)
    result = update(["lung", "heart"])
    assert dataset_json(result)["labels"] == {"background": 0, "heart": 1, "lung": 2}
    assert result.changes.converted == ("a_0",)
    same(labels(result, "a_0"), FLAT_HEART + 2 * FLAT_LUNG)
    assert all("a_0" in split["train"] for split in result.splits)

    scan(1, chamber=SMALLER)
    result = update(["chamber", "lung", "heart"], 'regions = { heart = ["chamber"] }')
    assert dataset_json(result)["labels"] == {"background": 0, "heart": [1, 3], "lung": 2, "chamber": 3}
    assert result.changes.changed == ("a_1",)
    same(labels(result, "a_1"), FLAT_HEART + 2 * SMALLER)
    assert update(["chamber", "lung", "heart"], 'regions = { heart = ["chamber"] }').changes.converted == ()


def test_a_union_may_be_declared_and_its_parts_may_arrive_later(first):
    names, unions = ["left", "right", "heart"], 'unions = { lungs = ["left", "right"] }'
    left = FLAT_LUNG * (np.arange(24) < 18)
    scan(7, left=left, right=FLAT_LUNG - left)
    scan(0, lungs=FLAT_LUNG)
    result = update(names, unions)
    assert (result.changes.changed, result.table.cases["a_0"].annotated) == (("a_0",), ("heart", "lungs"))
    assert fold_of(result)["a_0"] == fold_of(first)["a_0"]
    same(labels(result, "a_0"), FLAT_HEART + 2 * FLAT_LUNG)

    scan(0, left=left)
    result = update(names, unions)
    assert result.changes.converted == ("a_0",)
    same(labels(result, "a_0"), FLAT_HEART + 3 * FLAT_LUNG - left)

    # The union is now stored under the value of its new part.
    scan(8, middle=left)
    result = update(["middle", *names], 'unions = { lungs = ["middle", "left", "right"] }')
    same(labels(result, "a_0"), FLAT_HEART + 4 * FLAT_LUNG - 2 * left)
    assert "ramp_unions" not in dataset_json(update(["middle", *names]))


def test_the_ignore_label_moves_out_of_a_new_structures_way():
    write_raw("Dataset001_Old", {"heart": 1, "ignore": 2}, {str(n): HEART + 2 * LUNG for n in range(2)})
    converted('nnunet = "1"')
    save("b/1.nii.gz", noise(9))
    save("b/1_lung.nii.gz", LUNG)
    body = 'nnunet = "1"\n[sources.b]\nimages = "b/{case}.nii.gz"\nmasks = { lung = "b/{case}_lung.nii.gz" }'
    result = update(["heart", "lung"], body=body)
    assert dataset_json(result)["labels"]["ignore"] == 3
    same(labels(result, "a_0"), HEART + 3 * LUNG)


def test_a_changed_map_or_size_reaches_the_stored_files():
    for number in range(3):
        save(f"{number}.png", noise(number, FLAT_HEART.shape, np.uint8))
        save(f"maps/{number}.png", FLAT_HEART + 2 * FLAT_LUNG)
    body = 'images = "{case}.png"\nlabels = "maps/{case}.png"\nmap = { heart = %d }'
    first = converted(body % 1)
    same(labels(update(body=body % 2)), FLAT_LUNG)
    result = update(top="size = [40, 48]", body=body % 2)
    same(labels(result), FLAT_LUNG.repeat(2, 0).repeat(2, 1))
    assert result.splits == first.splits


def test_labels_that_were_edited_in_the_dataset_are_never_lost(first):
    edited = save(first.dataset.raw / "labelsTr" / "a_0.png", np.uint8(SMALLER))
    result = update()
    assert result.changes.edited == ("a_0",)
    assert result.table.digest != first.table.digest
    same(labels(result, "a_0"), SMALLER)
    assert "up to date" in update().summary

    save(first.dataset.raw / "labelsTr" / "a_6.png", FLAT_HEART)
    with pytest.raises(RampError, match=r"a_6.png was edited, and has gained or lost heart"):
        update()
    assert annotate(501, overwrite=True).splits == first.splits
    scan(7, heart=FLAT_HEART)
    assert update().table.cases["a_6"].annotated == ("heart",)

    scan(0, heart=FLAT_LUNG)
    with pytest.raises(RampError, match="a_0 was edited in the dataset, and its source has changed as well"):
        update()
    edited.unlink()
    same(labels(update(), "a_0"), FLAT_LUNG)


def test_a_users_own_splits_stay(first):
    own = [{"train": ["a_0", "a_1", "a_2", "a_6"], "val": ["a_3"]}]
    first.dataset.preprocessed.mkdir()
    (first.dataset.preprocessed / "splits_final.json").write_text(json.dumps(own))
    scan(7, patient=4, heart=FLAT_HEART)
    for number in range(10, 20):
        scan(number, heart=FLAT_HEART)
    (split,) = update().splits
    assert set(own[0]["train"]) < set(split["train"])
    assert (len(split["train"]), len(split["val"]), split["val"][-1]) == (12, 3, "a_3")
    assert {"a_4", "a_5", "a_7"}.isdisjoint(split["train"] + split["val"])
    assert json.loads((first.dataset.preprocessed / "splits_final.json").read_text()) == [split]


def as_version_0_2_1_wrote(result):
    raw = result.dataset.raw
    content = {key: value for key, value in dataset_json(result).items() if not key.startswith("ramp")}
    (raw / "dataset.json").write_text(json.dumps(content | {"ramp": result.table.to_json()}))
    for name in ("annotation_table.json", LEDGER_FILE, HISTORY_FILE):
        (raw / name).unlink()


def test_an_older_dataset_is_compared_once_and_knows_its_renamed_scans(first):
    as_version_0_2_1_wrote(first)
    Path("p4/4.png").rename("p4/renamed.png")
    Path("p4/4").rename("p4/renamed")
    Path("p4").rename("p9")
    scan(0, heart=SMALLER)
    result = update()
    assert (result.changes.changed, len(result.changes.converted)) == (("a_0",), 7)
    assert fold_of(result)["a_renamed"] == fold_of(first)["a_4"]
    assert update().changes.converted == ()

    as_version_0_2_1_wrote(result)
    save(first.dataset.raw / "labelsTr" / "a_1.png", np.uint8(SMALLER))
    with pytest.raises(RampError, match="a_1 differs from its source, and some of the dataset's files were edited"):
        update()


def test_a_dicom_export_may_be_moved_and_gain_scans():
    def write(number, patient):
        voxels = dicoms.speckled(number)
        marked = np.zeros(voxels.shape, np.uint8)
        marked[1:3, 2:8, 3:9] = 1
        dicoms.write_patient(f"export/{number}", voxels, marked, {"heart": 1}, patient=patient)

    for number in range(3):
        write(number, f"person{number}")
    first = converted('dicom = "export"\nany_intensity = true', channels=["CT"])
    write(3, "person3")
    Path("export").rename("moved")
    result = update(body='dicom = "moved"\nany_intensity = true', channels=["CT"])
    assert len(result.changes.added) == 1
    assert result.changes.converted == result.changes.added
    assert fold_of(result) == fold_of(first) | {result.changes.added[0]: 3}
    assert "export" not in (result.dataset.raw / "case_key.csv").read_text().replace(os.getcwd(), "")
    fresh = converted('dicom = "moved"\nany_intensity = true', channels=["CT"], dataset_id=502)
    fingerprints = [(own.dataset.preprocessed / "dataset_fingerprint.json").read_text() for own in (result, fresh)]
    assert fingerprints[0] == fingerprints[1]
    assert not any(b"person" in content for content in contents(result.dataset.raw).values())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"structures": ["cor"]}, "not remove or rename"),
        ({"channels": ["MR"]}, "cannot change them"),
        ({"dataset_id": 502}, "There is no dataset 502"),
        ({"overwrite": True}, "Pass one of them"),
        ({"body": 'images = "other/{case}.png"\nmasks = "other/{case}/{structure}.png"'}, "none of the patients"),
    ],
)
def test_what_an_update_cannot_do_is_refused(first, options, message):
    scan(20, heart=FLAT_HEART)
    Path("p20").rename("other")
    before = contents(os.environ["nnUNet_raw"])
    with pytest.raises(RampError, match=message):
        update(**options)
    assert contents(os.environ["nnUNet_raw"]) == before


@pytest.mark.parametrize("killed", [False, True])
def test_an_interruption_between_the_two_renames_loses_nothing(first, monkeypatch, killed):
    before, rename = contents(first.dataset.raw), Path.rename
    scan(7, heart=FLAT_HEART)

    def interrupted(path, target):
        if path.name == "new":
            raise KeyboardInterrupt
        return rename(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", interrupted)
        if killed:
            patch.setattr(versions, "_settle", lambda *_: None)
        with pytest.raises(KeyboardInterrupt):
            update()
    assert contents(first.dataset.raw) == ({} if killed else before)
    assert convert("sources.toml", 501, update=True).changes.converted == ("a_7",)
    assert sorted(os.listdir(os.environ["nnUNet_raw"])) == [first.dataset.name, "replaced"]


def test_a_new_structure_is_not_absent_from_earlier_cases_unless_the_source_says_so():
    def add(number, drawn):
        save(f"i/{number}.png", noise(number, FLAT_HEART.shape, np.uint8))
        save(f"m/{number}.png", np.uint8(drawn))

    def settings(empty, **values):
        source = {"images": "i/{case}.png", "labels": "m/{case}.png", "map": values, "empty": empty}
        return {"name": "A", "channels": "XR", "structures": list(values), "sources": {"a": source}}

    add(0, FLAT_HEART)
    convert(settings("absent", heart=1), 1)
    add(1, np.where(FLAT_HEART, 1, 2 * FLAT_LUNG))
    with pytest.raises(RampError, match="lung is new"):
        convert(settings("absent", heart=1, lung=2), 1, update=True)
    table = convert(settings({"": "absent", "lung": "unknown"}, heart=1, lung=2), 1, update=True).table
    assert [record.annotated for record in table.cases.values()] == [("heart",), ("heart", "lung")]
