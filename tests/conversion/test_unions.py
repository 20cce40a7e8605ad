"""One outline for several structures, from the sources file to the completed dataset."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk
import torch
from scipy import ndimage

from nnunet_ramp import (
    OpenDataset,
    RampError,
    complete,
    configure,
    convert,
    evaluate,
    find_best,
    inspect,
    merge,
    write_report,
)
from nnunet_ramp.annotation.labels import LabelScheme
from nnunet_ramp.annotation.table import CaseRecord, SliceRange
from nnunet_ramp.functional import teaching
from nnunet_ramp.functional.marginal import DeepMarginalLoss
from nnunet_ramp.labelling.filling import OpenLabels
from nnunet_ramp.prediction.inference.pieces import Piece
from tests.support import phantoms, stock
from tests.support.targets import ABC, target_of
from tests.support.workspace import ramp

BALLS = {"balls": ["left_ball", "right_ball"]}
VALUES = {"left_ball": [1], "right_ball": [2], "bar": [3], "balls": [1, 2]}
AB_JOINED = LabelScheme(ABC.values, unions={"ab": ("a", "b")})
pytestmark = pytest.mark.usefixtures("user_folder")


def sources(*annotated, **settings):
    """A case per entry, with a mask file for each of its names. Returns the settings and the full labels."""
    rng, full = np.random.default_rng(0), {}
    for number, names in enumerate(annotated):
        image, full[f"a_{number}"] = phantoms.phantom(rng)
        phantoms.write_image(Path(f"{number}/image.png"), image)
        for name in names:
            mask = np.isin(full[f"a_{number}"], VALUES[name])
            phantoms.write_image(Path(f"{number}/{name}.png"), mask.astype(np.uint8) * 255)
    source = {"images": "{case}/image.png", "masks": "{case}/{structure}.png"} | settings
    return {
        "name": "U",
        "channels": "MR",
        "structures": phantoms.STRUCTURES,
        "unions": BALLS,
        "sources": {"a": source},
    }, full


def stored(dataset):
    opened = OpenDataset.find(dataset)
    return [
        (set(own.annotated), set(opened.labels(case).present) - {0}) for case, own in sorted(opened.table.cases.items())
    ]


MIXED = ["balls"], ["left_ball", "balls"], ["left_ball", "right_ball", "bar"], ["right_ball"]
AS_STORED = [(set(names), values) for names, values in zip(MIXED, ({1}, {1, 2}, {1, 2, 3}, {2}), strict=True)]


def test_a_union_gets_no_label_and_keeps_its_meaning_through_merge_and_annotate():
    assert "balls is a union of left_ball, right_ball." in convert(sources(*MIXED)[0], 1).summary
    assert list(OpenDataset.find(1).dataset_json["labels"]) == ["background", *phantoms.STRUCTURES]
    assert stored(1) == AS_STORED
    merge([1], 2)
    ramp("annotate", 1, "--overwrite")
    assert stored(1) == stored(2) == AS_STORED
    assert not [problem for problem in inspect(1, output="page.html").problems if "too few" not in problem]


def test_a_source_with_the_parts_is_not_said_to_lack_their_union():
    assert "no mask file" not in convert(sources(phantoms.STRUCTURES, phantoms.STRUCTURES)[0], 1).summary


def test_empty_masks_beside_a_union_or_a_part_are_not_taken_for_absence():
    settings, _ = sources(["balls"], ["left_ball", "right_ball", "bar"], empty="absent")
    for path in ("0/left_ball.png", "0/right_ball.png", "1/balls.png"):
        phantoms.write_image(Path(path), np.zeros((32, 32), np.uint8))
    convert(settings, 1)
    assert stored(1) == [AS_STORED[0], AS_STORED[2]]


def test_a_union_that_disagrees_with_all_its_parts_gives_way():
    settings, full = sources(list(VALUES), list(VALUES))
    phantoms.write_image(Path("0/balls.png"), np.roll(np.isin(full["a_0"], [1, 2]), 2, 0).astype(np.uint8) * 255)
    assert "give way" in convert(settings, 1).summary
    assert [names for names, _ in stored(1)] == [set(phantoms.STRUCTURES), set(VALUES)]
    assert np.array_equal(OpenDataset.find(1).labels("a_0").values[0], full["a_0"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"unions": {"balls": ["left_ball"]}}, "at least two parts"),
        ({"unions": {"bar": ["left_ball", "right_ball"]}}, "cannot name a union"),
        ({"unions": {"balls": ["left_ball", "rihgt_ball"]}}, "right_ball"),
        ({"unions": BALLS | {"other": ["right_ball", "bar"]}}, "share a part"),
        ({"regions": {"bar": "left_ball"}}, "exclude each other"),
        ({}, "does not show where its parts divide"),
    ],
)
def test_faulty_unions_are_refused(change, message):
    with pytest.raises(RampError, match=message):
        convert(sources(["balls", "bar"])[0] | change, 1)


@pytest.mark.parametrize(
    "command", [("annotate", 1, "--missing", "absent"), ("merge", 1, "-d", 2, "--empty", "absent")]
)
def test_a_label_of_an_existing_dataset_becomes_a_union(command):
    raw = phantoms.write_dataset(1, [phantoms.STRUCTURES] * 2, table=False)
    labels = {"background": 0, "balls": 1, "left_ball": 2, "right_ball": 3, "bar": 4}
    phantoms.edit_json(raw / "dataset.json", lambda content: content.update(labels=labels))
    full = [sitk.GetArrayFromImage(sitk.ReadImage(path)) for path in sorted(raw.glob("labelsFull/*"))]
    for number, lookup in enumerate(([0, 1, 1, 4], [0, 2, 3, 4])):
        phantoms.write_image(raw / f"labelsTr/case_00{number}.png", np.uint8(lookup)[full[number]])
    ramp(*command, "--union", "balls=left_ball, right_ball")
    opened = OpenDataset.find(1 if command[0] == "annotate" else 2)
    assert stored(opened.dataset) == [({"balls", "bar"}, {1, 3}), (set(phantoms.STRUCTURES), {1, 2, 3})]
    assert np.array_equal(opened.labels(max(opened.files)).values[0], full[1])
    assert opened.scheme.structures == phantoms.STRUCTURES


def test_a_rim_around_a_drawn_part_is_not_taken_for_the_other():
    settings, full = sources(["left_ball", "balls"], phantoms.STRUCTURES)
    narrower = ndimage.binary_erosion(full["a_0"] == 1, iterations=2)
    phantoms.write_image(Path("0/left_ball.png"), narrower.astype(np.uint8) * 255)
    convert(settings, 1)
    assert np.array_equal(OpenDataset.find(1).labels("a_0").values[0], narrower + 2 * (full["a_0"] == 2))


def test_a_stand_in_never_comes_to_pass_for_its_own_structure():
    settings, full = sources(["balls"], phantoms.STRUCTURES)
    raw = convert(settings, 1).dataset.raw
    Path("presence.csv").write_text("case,left_ball\na_0,no\n")
    assert "would change their meaning" in ramp("annotate", 1, "--overwrite", "--table", "presence.csv", status=2)
    shutil.copytree(raw / "labelsTr", "copies")
    with pytest.raises(RampError, match="hold a union"):
        evaluate(1, "copies", references="copies", missing="unknown")

    phantoms.write_image(raw / "labelsTr/a_0.png", full["a_0"] * (full["a_0"] < 3))
    with pytest.raises(RampError, match="a_0 has gained right_ball"):
        merge([1], 2)
    ramp("annotate", 1, "--overwrite")
    assert stored(1)[0] == ({"left_ball", "right_ball", "balls"}, {1, 2})


def test_an_update_takes_parts_that_arrive_later_and_names_outlines_that_went():
    settings, full = sources(["balls"], ["balls", "bar"], phantoms.STRUCTURES)
    convert(settings, 1)
    phantoms.write_image(Path("0/left_ball.png"), (full["a_0"] == 1).astype(np.uint8) * 255)
    Path("1/bar.png").unlink()
    assert "no longer give (1): a_1 (bar)" in convert(settings, 1, update=True).summary
    assert stored(1)[:2] == [({"left_ball", "balls"}, {1, 2}), ({"balls"}, {1})]


def test_a_slice_range_of_a_part_holds_inside_its_union():
    record = CaseRecord(source="", annotated=["ab"], presence={"a": SliceRange(axis=2, start=0, stop=1)})
    labels, box = OpenLabels(np.ones((1, 1, 3), np.uint8), record, AB_JOINED), (slice(0, 1), slice(0, 1), slice(0, 3))
    only_a = Piece(box, np.arange(2), np.float32([0.1, 0.9]).reshape(2, 1, 1, 1).repeat(3, 3))
    assert labels.settled(labels.decide(only_a)[0], (1, 1, 1))[0].tolist() == [[[1, 2, 2]]]


def test_a_case_is_scored_on_its_union_and_a_case_with_all_parts_counts_for_it_too():
    settings, full = sources(*MIXED)
    convert(settings, 1)
    for case, labels in full.items():
        phantoms.write_image(Path(f"swapped/{case}.png"), np.uint8([0, 2, 1, 3])[labels])
    result = evaluate(1, "swapped", compare="swapped", output="scores.json")
    assert {(own.case, own.dice) for own in result.scores if own.structure == "balls"} == {
        (f"a_{n}", 1) for n in range(3)
    }
    assert {own.case for own in result.scores if own.structure == "left_ball"} == {"a_1", "a_2"}
    assert result.overall.dice.mean == pytest.approx(1 / 3)
    assert json.loads(Path("scores.json").read_text())["foreground_mean"]["Dice"] == pytest.approx(1 / 3)


def test_inside_a_union_a_voxel_is_one_of_its_parts_and_outside_it_none():
    target = target_of(torch.tensor([[[[1, 0]]]]), [["ab"]], AB_JOINED)
    chances = torch.tensor([[0.4, 0.1, 0.3, 0.2], [0.1, 0.5, 0.1, 0.3]]).T.reshape(1, 4, 1, 2)
    assert DeepMarginalLoss([1.0])([chances.log()], [target]).item() == pytest.approx(-np.log(0.4))
    taught = teaching.completed(chances.log(), target, confidence=0.7).probabilities
    assert taught[0, :, 0].T.tolist() == [[0, 1, 0], [0, 0, 1]]


def test_in_a_vicinal_example_a_unions_share_falls_to_its_parts_together():
    labels, shares = torch.tensor([[[[1]], [[3]]]]), torch.tensor([[[[0.25]], [[0.75]]]])
    target = target_of(labels, [["ab", "c"]], AB_JOINED, shares)
    posterior = teaching.constrained(torch.tensor([0.4, 0.1, 0.3, 0.2]).log().view(1, 4, 1, 1), target)
    assert posterior.flatten().tolist() == pytest.approx([0, 0.25 / 4, 0.75 / 4, 0.75])


def test_no_voxel_of_a_union_is_left_without_a_part():
    labels = OpenLabels(np.uint8([[[1, 1, 1, 1, 0]]]), CaseRecord(source="", annotated=["ab"]), AB_JOINED)
    filled, guessed = labels.settled(np.uint8([[[0, 1, 2, 0, 0]]]), (1, 1, 1))
    assert (filled.tolist(), guessed) == ([[[1, 1, 2, 2, 0]]], [])
    assert labels.settled(np.zeros((1, 1, 5), np.uint8), (1, 1, 1))[1] == ["a", "b"]


def test_a_model_learns_the_parts_and_complete_divides_each_union():
    settings, full = sources(*[["balls"]] * 6, ["left_ball"], ["right_ball"], ["bar"], ["bar"])
    convert(settings, 1)
    stock.plan_and_preprocess(1, verify=True)
    configure(1, "quick", small=True, epochs=1, steps_per_epoch=120, validation_steps=1, seed=0, vicinal=True)
    stock.train(1, "quick", 0)
    write_report(1, output="report.html")
    assert "balls" in Path("report.html").read_text()
    best = find_best(1).best
    scores = evaluate(1, best.name)
    assert scores.structures["balls"].dice.cases
    assert (best.dice.mean, best.dice.cases) == (pytest.approx(scores.overall.dice.mean), scores.overall.dice.cases)
    complete(1, 2, device="cpu")
    opened = OpenDataset.find(2)
    for case in (f"a_{number}" for number in range(6)):
        found, balls = opened.labels(case).values[0], np.isin(full[case], [1, 2])
        assert np.array_equal(np.isin(found, [1, 2]), balls)
        assert (found == full[case])[balls].mean() > 0.95
        assert opened.table.cases[case].scored == ("balls",)
    merge([2], 3)
    assert OpenDataset.find(3).table.cases["UCompleted_a_0"].scored == ("balls",)
