import json
import os
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from nnunet_ramp.adapter.loaders import build_loaders
from nnunet_ramp.annotation.labels import LabelScheme
from nnunet_ramp.annotation.table import CaseRecord
from nnunet_ramp.recipe.settings import DEFAULT, Balance, Recipe, Vicinal
from nnunet_ramp.training.data.batch import Sample, unpacked
from nnunet_ramp.training.data.donors import DonorPool
from nnunet_ramp.training.data.loader import TrainingLoader, balanced_chances
from nnunet_ramp.training.data.preprocessed import Case, Frame, Location, Span
from nnunet_ramp.training.dataset_facts import facts_of
from tests.support import phantoms, stock
from tests.training.trainers import FLAT, started

WHOLE = np.zeros(3), np.ones(3)


def case(key, annotated, presence=None, spans=None, lies=(0.0, 1.0), first_half=(0.5, 0.5, 0.5)):
    record = CaseRecord(source="s", annotated=annotated, presence=presence or {})
    frame = Frame(np.full(3, 10.0), np.zeros(3), np.ones(3), np.full(3, 10.0))
    location = lies and Location(np.full(3, lies[0]), np.full(3, lies[1]), np.array(first_half))
    return Case(key, record, frame, dict.fromkeys(record.outlined, location) if lies else {}, spans or {})


def donors(base, others, patch=WHOLE, structures=("a", "b"), unions=(), **settings):
    scheme = LabelScheme({name: (value,) for value, name in enumerate(structures, 1)}, unions=dict(unions))
    pool = DonorPool(Vicinal(**settings), [base, *others], scheme)
    draws = [pool.draw(base, *patch, np.random.default_rng(seed)) for seed in range(20)]
    return {tuple((donor.case.key, tuple(sorted(donor.structures))) for donor in draw) for draw in draws}


def test_thirty_structures_take_no_more_cases_than_the_cap():
    names = [f"s{number}" for number in range(30)]
    base, *others = [case(name, (name,)) for name in names]
    assert {len(draw) for draw in donors(base, others, structures=names)} == {4}


def test_one_case_supplies_all_that_it_annotates():
    expected = {(("base", ("a",)), ("both", ("b", "c")))}
    assert donors(case("base", ("a",)), [case("both", ("a", "b", "c"))], structures="abc") == expected


def test_a_union_supplies_all_its_parts_or_none():
    cases = [case("both", ("ab",)), case("a", ("a",)), case("b", ("b",)), case("c", ("c",))]

    def suppliers(base):
        draws = donors(base, [own for own in cases if own != base], structures="abc", unions={"ab": ("a", "b")})
        return {frozenset(key for key, _ in draw) for draw in draws}

    assert suppliers(cases[0]) == {frozenset({"both", "c"})}
    assert suppliers(cases[1]) == {frozenset("abc")}
    assert suppliers(cases[3]) == {frozenset({"both", "c"}), frozenset("abc")}


def test_a_part_of_the_base_cases_union_is_not_supplied_as_absent():
    base = case("base", ("ab",), spans={"a": Span(0, 0.8, 1)})
    assert donors(base, [], (np.zeros(3), np.full(3, 0.5)), unions={"ab": ("a", "b")}) == {(("base", ("ab",)),)}


def test_the_base_case_supplies_what_is_known_to_be_absent():
    base, other = case("base", ("a", "b"), {"b": False}), case("other", ("b",))
    assert donors(base, [other]) == {(("base", ("a", "b")),)}
    assert donors(base, [other], weak_labels=False) == {(("base", ("a",)), ("other", ("b",)))}


def test_what_is_known_to_be_present_comes_from_a_case_that_holds_it_there():
    others = [
        case("healthy", ("b",), lies=None),
        case("low", ("b",), lies=(0, 0.3)),
        case("high", ("b",), lies=(0.5, 1)),
    ]
    somewhere = case("base", ("a",), {"b": True})
    assert {draw[1][0] for draw in donors(somewhere, others)} == {"low", "high"}
    ranged = case("base", ("a",), {"b": True}, {"b": Span(0, 0.4, 0.8)})

    def in_slice(start):
        return donors(ranged, others, (np.array([start, 0, 0]), np.array([start + 0.1, 1, 1])))

    assert in_slice(0.6) == {(("base", ("a",)), ("high", ("b",)))}
    assert in_slice(0.8) == {(("base", ("a", "b")),)}
    assert in_slice(0.4) == {(("base", ("a",)),)}


@pytest.mark.parametrize(
    ("halves", "one_sided"),
    [([0.5, 0.6, 0.4], ()), ([0, 0.1, 0], ("a",)), ([1, 1, 0.9], ("a",)), ([0, 1, 0, 1], ())],
)
def test_masks_tell_whether_a_structure_is_one_sided(halves, one_sided):
    cases = [case("", ("a",), first_half=(1, 0.5, half)) for half in halves]
    flat = SimpleNamespace(patch_size=[8, 8], batch_size=2, previous_stage_name=None)
    assert facts_of(cases, cases, LabelScheme({"a": (1,)}), flat).one_sided == one_sided


UNMIXED = DEFAULT.model_copy(update={"vicinal": None})


class KeysOnly:
    """Stands in for reading files, so that a thousand cases need no preprocessing."""

    def real(self, case, foreground, visible):
        key = f"{case.key} {'centred' if foreground else 'anywhere'}"
        return Sample(key, torch.zeros(1, 1, 1), torch.zeros(1, 1, 1), frozenset(visible))


@pytest.mark.parametrize("foreground", [[False], [False, True], [False] * 4 + [True] * 2])
def test_half_of_the_samples_are_labelled_with_eight_labelled_cases_in_a_thousand(foreground):
    np.random.seed(0)
    cases = [case("labelled", ("a",))] * 8 + [case("unlabelled", ())] * 992
    loader = TrainingLoader(KeysOnly(), cases, LabelScheme({"a": (1,)}), foreground, UNMIXED)

    def share(progress, beginning):
        loader.progress.fill_(progress)
        return np.mean(
            [key.startswith(beginning) for _ in range(300) for key in next(loader)["keys"][: len(foreground)]]
        )

    assert share(0, "labelled") == 1
    assert share(0.9, "labelled") == pytest.approx(0.5, abs=0.07)
    assert share(0.9, "labelled centred") == pytest.approx(0.5 * np.mean(foreground), abs=0.05)


@pytest.mark.parametrize(
    ("recipe", "share"), [(Recipe(), 4 / 104), (Recipe(balance=Balance(power=0.5)), 2 / 12), (UNMIXED, 1 / 2)]
)
def test_the_cases_of_a_rare_structure_are_drawn_more_often(recipe, share):
    np.random.seed(0)
    cases = [case("common", ("a",))] * 100 + [case("rare", ("b",))] * 4 + [case("unlabelled", ())] * 50
    loader = TrainingLoader(KeysOnly(), cases, LabelScheme({"a": (1,), "b": (2,)}), [False] * 8, recipe)
    keys = [key for _ in range(300) for key in next(loader)["keys"]]
    assert np.mean([key.startswith("rare") for key in keys]) == pytest.approx(share, abs=0.025)


def test_a_case_counts_by_its_rarest_structure():
    cases = [case("both", ("a", "b")), *[case("one", ("a",))] * 3]
    assert balanced_chances(cases, 1) == pytest.approx([4 / 7, 1 / 7, 1 / 7, 1 / 7])
    assert balanced_chances(cases[1:], 1) is None


def test_the_warm_up_has_its_share_and_ends(planned):
    trainer = started(FLAT, "", "vicinal.share=0.5", "vicinal.until=0.5")
    batches = [next(trainer.dataloader_train) for _ in range(10)]
    known = torch.stack([unpacked(batch, trainer.device).target.known for batch in batches])
    assert known[:, 3:].all()
    assert not known[:, :3].all()
    for batch in batches[:2]:
        trainer.train_step(batch)
    assert all("shares" not in next(trainer.dataloader_train) for _ in range(5))


def write_slabs(with_ranges):
    """Volumes of different grids and zero margins, whose thick axis nnU-Net moves first. All hold the same anatomy.

    Structure a fills 30 to 50% of the thick axis and b 50 to 80%, and their intensities give them away.
    """
    folder = Path(os.environ["nnUNet_raw"]) / "Dataset009_Slabs"
    cases = {}
    for number, (slices, margin, annotated) in enumerate([(10, 0, "a"), (20, 4, "a"), (20, 2, "b"), (30, 6, "b")]):
        along = (np.arange(slices) + 0.5) / slices
        full = np.broadcast_to(np.select([along < 0.3, along < 0.5, along < 0.8], [0, 1, 2]), (24, 24, slices))
        image = np.array([1, 2, 3], np.float32)[full]
        image[..., :margin] = 0
        spacing = (1, 1, 60 / slices)
        labels = (full * (full == 1 + "ab".index(annotated))).astype(np.uint8)
        phantoms.write_image(folder / "imagesTr" / f"c{number}_0000.nii.gz", image, spacing)
        phantoms.write_image(folder / "labelsTr" / f"c{number}.nii.gz", labels, spacing)
        other, (start, stop) = ("b", (0.5, 0.8)) if annotated == "a" else ("a", (0.3, 0.5))
        presence = {other: {"axis": 2, "start": round(start * slices), "stop": round(stop * slices)}}
        cases[f"c{number}"] = {"source": "s", "annotated": [annotated], "presence": presence if with_ranges else {}}
    content = {"channel_names": {"0": "nonorm"}, "labels": {"background": 0, "a": 1, "b": 2}, "numTraining": 4}
    content |= {"file_ending": ".nii.gz", "ramp": {"format": 1, "cases": cases}}
    (folder / "dataset.json").write_text(json.dumps(content))


def batches_without_intensity_changes(base, suffix, count):
    stock.plan_and_preprocess(9, [base])
    trainer = started(9, suffix, "mirroring=on", base=base)
    assert trainer.plans_manager.transpose_forward[0] == 2
    loader = build_loaders(trainer, trainer.run)[0]
    finish = loader._cutter._augmentation.finish
    finish.transforms = [step for step in finish.transforms if type(step).__name__ != "RandomTransform"]
    return [unpacked(next(loader), trainer.device) for _ in range(count)]


@pytest.mark.parametrize("base", ["2d", "3d_fullres"])
def test_slice_ranges_follow_transposing_cropping_resampling_and_augmentation(workspace, base):
    write_slabs(with_ranges=True)
    batches = batches_without_intensity_changes(base, "_Marginal", 25)
    images = torch.cat([batch.images for batch in batches])[:, 0]
    known = torch.cat([batch.target.known for batch in batches])
    marked = torch.cat([batch.target.probabilities for batch in batches])
    for index, intensity in enumerate([2, 3]):
        inside = (images - intensity).abs() < 0.01
        taught_as_absent = known[:, index] & (marked[:, index] == 0)
        # Interpolation at the image's rim passes through every intensity.
        assert (taught_as_absent & inside).sum() / inside.sum() < 0.01
        assert taught_as_absent[(images - 1).abs() < 0.01].float().mean() > 0.99
        assert not known[:, index][inside].all()


@pytest.mark.parametrize("base", ["2d", "3d_fullres"])
def test_vicinal_examples_take_the_same_relative_place_under_one_transform(workspace, base):
    write_slabs(with_ranges=False)
    batches = batches_without_intensity_changes(base, "_Vicinal", 15)
    images = torch.cat([batch.images for batch in batches])[:, 0]
    marked = torch.cat([batch.target.probabilities for batch in batches])
    assert all(batch.target.known.all() for batch in batches)
    # Where cases were out of line, one's structure would be averaged into the background, or meet the other's.
    assert ((images > 1.4) & (marked.sum(1) == 0)).sum() / (marked.sum(1) > 0).sum() < 0.03
    assert (marked > 0).all(1).sum() / (marked.sum(1) > 0).sum() < 0.03
    assert [images[marked[:, index] == 1].median().item() for index in (0, 1)] == pytest.approx([2, 3], abs=0.1)


def test_a_channel_that_nnunet_does_not_standardise_is_measured(planned):
    write_slabs(with_ranges=False)
    stock.plan_and_preprocess(9, ["3d_fullres"])
    # Half of the voxels are 1, a fifth 2 and the rest 3, less a margin of ones.
    scales = started(9, base="3d_fullres").kit.scales
    assert (scales.mean.item(), scales.deviation.item()) == pytest.approx((1.9, 0.87), abs=0.1)
    assert (started(FLAT).kit.scales.mean.item(), started(FLAT).kit.scales.deviation.item()) == (0, 1)
