"""The package as a notebook uses it."""

import json

import pytest

import nnunet_ramp
from nnunet_ramp import RampError, configure


def test_results_display_in_one_short_line_and_print_in_full(manual):
    results = [
        nnunet_ramp.merge(501, 502, dry_run=True),
        nnunet_ramp.evaluate(501, "predictions", references="my_test_labels"),
        nnunet_ramp.find_best(501, "2d", trainers="nnUNetTrainerRAMP", plans="nnUNetPlans", folds=0),
        nnunet_ramp.complete(501, 502, "2d", folds=0),
        nnunet_ramp.export(501, "model.zip", "2d", folds=0),
    ]
    for result in results:
        assert repr(result).startswith(f"<{type(result).__name__}")
        assert len(repr(result)) < 120 < len(str(result))
    assert repr(results[0].table) == "<AnnotationTable: 6 cases from Chest>"


def test_settings_mean_the_same_as_texts_keywords_or_a_mapping(manual):
    configure(501, "texts", settings=["epochs=10", "teacher=off", "vicinal.alpha=0.5"])
    configure(501, "keywords", epochs=10, teacher=False, vicinal={"alpha": 0.5})
    configure(501, "mapping", settings={"epochs": 10, "teacher": None, "vicinal.alpha": 0.5})
    configure(501, "both", settings="epochs=10", teacher=False, vicinal={"alpha": 0.5})
    added = json.loads((manual.preprocessed / "nnUNetPlans.json").read_text())["configurations"]
    assert added["texts"] == added["keywords"] == added["mapping"] == added["both"]
    assert added["texts"]["ramp"].items() >= {"epochs": 10, "teacher": False, "vicinal": {"alpha": 0.5}}.items()
    with pytest.raises(RampError, match="Did you mean 'epochs'"):
        configure(501, "typo", epoch=1)
    with pytest.raises(RampError, match="twice"):
        configure(501, "twice", settings="epochs=1", epochs=2)


def test_an_unknown_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="conevrt"):
        _ = nnunet_ramp.conevrt
