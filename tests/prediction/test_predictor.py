"""Our predictor against nnU-Net's own."""

from functools import partial
from itertools import combinations

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from nnunetv2.inference import predict_from_raw_data
from nnunetv2.inference.sliding_window_prediction import compute_gaussian
from nnunetv2.preprocessing.resampling.default_resampling import resample_data_or_seg_to_shape
from scipy import ndimage

from nnunet_ramp.errors import RampError
from nnunet_ramp.prediction.inference import window
from nnunet_ramp.prediction.inference.networks import Networks
from nnunet_ramp.prediction.inference.resizing import Resizing
from nnunet_ramp.prediction.predictor import Predictor
from nnunet_ramp.storage.model.choice import Choice
from tests.support.made_models import LABELS, configuration, write_model

CPU = torch.device("cpu")
PLAIN = {"channel_names": {"0": "T1", "1": "T2"}, "labels": LABELS, "file_ending": ".nii.gz"}
REGIONS = PLAIN | {"labels": {"background": 0, "whole": [1, 2], "core": 2}, "regions_class_order": [1, 2]}


def blobs(shape):
    """Two channels with an empty margin, which nnU-Net crops, and an empty corner, which it may mask."""
    image = ndimage.gaussian_filter(np.random.default_rng(0).normal(50, 900, (2, *shape)), (0, 1, 2, 2))
    image[:, :, :3] = image[..., -2:] = image[:, :, :8, :8] = 0
    return image.astype(np.float32)


def stock(model, folds, image, spacing, earlier=None):
    """nnU-Net's prediction, but added up in single precision: its half precision is coarse in an image's corners."""
    predictor = predict_from_raw_data.nnUNetPredictor(device=CPU, allow_tqdm=False)
    predictor.initialize_from_trained_model_folder(str(model.folder), folds)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "half", torch.float32)
        patch.setattr(predict_from_raw_data, "compute_gaussian", partial(compute_gaussian, dtype=torch.float32))
        return predictor.predict_single_npy_array(image, {"spacing": spacing}, earlier, None, True)


def probabilities(predictor, image, spacing):
    whole = np.full((predictor.outputs, *image.shape[1:]), np.nan)
    for piece in predictor.pieces(image, spacing):
        assert np.isnan(whole[:, *piece.box]).all()
        whole[:, *piece.box] = 0
        whole[piece.outputs, *piece.box] = piece.probabilities
    return whole


def assert_alike(predictor, image, spacing, labels, expected):
    np.testing.assert_allclose(probabilities(predictor, image, spacing), expected, atol=0.002)
    assert np.mean(predictor.predict(image, spacing).labels == labels) > 0.999
    assert len(np.unique(labels)) > 1


@pytest.mark.parametrize(
    ("content", "settings", "options", "shape", "spacing"),
    [
        (PLAIN, configuration((8, 16, 16)), {"folds": (0, 1)}, (20, 30, 70), (1, 1, 1)),
        (PLAIN, configuration((16, 16, 16), (1.5, 2, 2)), {"mirror": (0, 2)}, (18, 70, 30), (1, 1.2, 0.9)),
        (PLAIN, configuration((8, 16, 16), (4, 1, 1)), {"order": (2, 0, 1)}, (20, 24, 19), (1.3, 0.8, 5)),
        (REGIONS, configuration((8, 16, 16), (2, 1, 1), use_mask_for_norm=[True, False]), {}, (5, 30, 30), (5, 1, 1)),
        (PLAIN, configuration((16, 16), (2, 2)), {"mirror": (1,), "order": (1, 0, 2)}, (40, 20, 50), (1, 6, 1)),
        (
            REGIONS,
            configuration((64, 32), normalization_schemes=["CTNormalization"] * 2),
            {},
            (1, 300, 40),
            (999, 1, 1),
        ),
        (PLAIN, configuration((8, 16, 16), (2, 2, 2), bright=True), {}, (20, 30, 70), (1, 1, 1)),
    ],
    ids=["folds", "resampled", "thick and transposed", "padded regions", "2d of a volume", "picture", "absent outputs"],
)
def test_it_predicts_what_nnunet_does(tmp_path, content, settings, options, shape, spacing):
    model, image = write_model(tmp_path, content, made=settings, **options), blobs(shape)
    folds = options.get("folds", (0,))
    assert_alike(Predictor(Choice((model,), folds), CPU), image, spacing, *stock(model, folds, image, spacing))


def test_the_air_around_a_patient_goes_through_the_network_once(tmp_path, monkeypatch):
    made = configuration((8, 16, 16), (1, 1.2, 1.2), normalization_schemes=["CTNormalization"] * 2)
    model, image = write_model(tmp_path, PLAIN, made=made), np.full((2, 8, 20, 160), -1000, np.float32)
    image[..., :20] = blobs((8, 20, 20))
    predictor, tiles, real = Predictor(Choice((model,), (0,)), CPU), [], Networks.logits
    assert_alike(predictor, image, (1, 1, 1), *stock(model, (0,), image, (1, 1, 1)))
    monkeypatch.setattr(Networks, "logits", lambda *given: tiles.append(1) or real(*given))
    predictor.predict(image, (1, 1, 1))
    assert len(tiles) < 16  # Of 32.


def test_a_window_in_half_precision_gives_the_same(tmp_path, monkeypatch):
    monkeypatch.setattr(window, "_SINGLE_PRECISION_VALUES", 0)
    model, image = write_model(tmp_path, PLAIN, made=configuration((8, 16, 16))), blobs((20, 30, 30))
    assert_alike(Predictor(Choice((model,), (0,)), CPU), image, (1, 1, 1), *stock(model, (0,), image, (1, 1, 1)))


def test_an_ensemble_of_a_cascade_and_a_model_that_is_transposed_otherwise(tmp_path):
    stages = {
        "coarse": configuration((8, 8, 8), (2, 2, 2)),
        "fine": configuration((8, 16, 16), previous_stage="coarse"),
    }
    coarse, fine = (write_model(tmp_path, PLAIN, name, **stages) for name in stages)
    flat = write_model(tmp_path, PLAIN, "flat", order=(2, 0, 1), flat=configuration((16, 16)))
    image, spacing = blobs((20, 30, 24)), (1, 1, 1)
    earlier = Predictor(Choice((coarse,), (0,)), CPU).predict(image, spacing).labels[None].astype(np.int16)
    mean = (stock(fine, (0,), image, spacing, earlier)[1] + stock(flat, (0,), image, spacing)[1]) / 2
    assert_alike(Predictor(Choice((fine, flat), (0,)), CPU), image, spacing, mean.argmax(0), mean)


SIDES = st.tuples(*[st.integers(1, 14)] * 3)


@given(SIDES, SIDES, st.sampled_from([(1, 1, 1), (5, 1, 1), (1, 1, 5)]), st.sampled_from([1, 3]))
def test_resizing_is_nnunets(old, new, spacing, order):
    values = np.random.default_rng(0).normal(size=old).astype(np.float32)
    settings = {"order": order, "order_z": 0, "force_separate_z": None}
    expected = resample_data_or_seg_to_shape(values[None], new, spacing, spacing, **settings)[0]
    resized = Resizing.between(old, new, spacing, spacing, settings).of_channel(torch.from_numpy(values))
    np.testing.assert_allclose(resized, expected, atol=1e-4)


@pytest.mark.parametrize("content", [PLAIN, REGIONS], ids=["classes", "regions"])
def test_with_several_folds_the_doubt_is_their_disagreement(tmp_path, content):
    model, image = write_model(tmp_path, content, folds=(0, 1, 2), made=configuration((8, 32, 32))), blobs((6, 30, 30))
    predictor = Predictor(Choice((model,), (0, 1, 2)), CPU)
    alone = [stock(model, (fold,), image, (1, 1, 1)) for fold in range(3)]
    for place, (name, doubt) in enumerate(predictor.predict(image, (1, 1, 1)).doubts.items()):
        masks = [own[place] > 0.5 if content is REGIONS else labels == LABELS[name] for labels, own in alone]
        pairs = [(2 * (one & other).sum(), one.sum() + other.sum()) for one, other in combinations(masks, 2)]
        assert doubt == pytest.approx(1 - np.divide(*np.sum(pairs, axis=0)), abs=0.01)


def test_folds_vote_once_on_each_voxel_however_the_tiles_overlap():
    for length, patch in ((5, 8), (8, 8), (9, 8), (37, 8), (4, 1)):
        votes, shares = np.zeros(length), np.zeros(length)
        for span in window._spans(length, patch):
            start = span.in_image.start - span.in_tile.start
            votes[start + span.leading.start : start + span.leading.stop] += 1
            shares[span.in_image] += span.share.numpy()
        np.testing.assert_allclose([votes, shares], 1, rtol=1e-6)


def test_a_network_that_puts_out_nan_gives_no_mask(tmp_path):
    model, image = write_model(tmp_path, PLAIN, made=configuration((8, 16, 16))), blobs((8, 16, 16))
    image[0, 4, 9, 9] = np.inf
    with pytest.raises(RampError, match="NaN"), np.errstate(invalid="ignore"):
        Predictor(Choice((model,), (0,)), CPU).predict(image, (1, 1, 1))
