"""Several names for one structure: aliases, or parts."""

import pytest

from tests.support.dicoms import rectangle, series, structure_set, write, write_series
from tests.support.scan_files import converted, labels, noise, refusal

pytestmark = pytest.mark.usefixtures("user_folder")

HERE, NEARBY, ELSEWHERE = ([rectangle(2, (3, 9), columns)] for columns in ((4, 10), (5, 11), (14, 20)))
BOTH = HERE + ELSEWHERE


def source(names, *cases):
    for case, regions in enumerate(cases, 1):
        write_series(f"{case}/ct", series(noise(case), Modality="MR"))
        write(f"{case}/rs.dcm", structure_set(regions))
    return f'images = "{{case}}/ct"\nlabels = "{{case}}/rs.dcm"\nmap = {{ heart = {names} }}\nempty = "unknown"\n'


def sizes(result):
    """The voxels of each case, or None where the structure is not annotated."""
    return [labels(result, case).sum() if own.annotated else None for case, own in result.table.cases.items()]


@pytest.mark.parametrize(("answer", "first"), [("first", 36), ("join", 42), ("unknown", None)])
def test_the_case_with_two_aliases_is_named_and_the_case_with_one_is_kept(answer, first):
    body = source(["Organ", "Pump"], {"Pump": NEARBY, "Organ": HERE}, {"Pump": HERE})
    message = refusal(body)
    assert "heart in a_1 ('Organ' and 'Pump')" in message
    assert "a_2" not in message
    result = converted(body + f'doubled = "{answer}"')
    assert sizes(result) == [first, 36]
    assert answer != "first" or labels(result)[2, 3, 4]


@pytest.mark.parametrize(
    ("names", "cases", "expected"),
    [
        (["Organ", "Pump"], [{"Organ": HERE, "Pump": HERE}, {"Pump": HERE}, {"Organ": [], "Pump": HERE}], [36] * 3),
        (["Heart", "Herz"], [{"Heart": HERE, "Herz": []}, {"Herz": HERE}], [36, 36]),
        (["heart", "Heart", "HEART"], [{"Heart": [], "HEART": HERE}, {"heart": HERE}], [36, 36]),
        (["Upper", "Lower"], [{"Upper": HERE, "Lower": ELSEWHERE}, {"Upper": HERE}], [72, None]),
        (["Upper", "Lower"], [{"Upper": HERE, "Lower": []}, {"Lower": HERE}], [None, 36]),
        (["Lung_L", "Lung_R", "Lt Lung"], [{"Lung_L": HERE, "Lung_R": ELSEWHERE}, {"Lt Lung": HERE}], [72, None]),
        (["Lungs", "Lung_L", "Lung_R"], [{"Lungs": BOTH}, {"Lung_L": HERE}, {"Lung_R": HERE}], [72, None, None]),
        (
            ["Lungs", "Lung_L", "Lung_R"],
            [
                {"Lungs": BOTH, "Lung_L": HERE, "Lung_R": ELSEWHERE},
                {"Lungs": BOTH, "Lung_L": []},
                {"Lung_L": HERE, "Lung_R": ELSEWHERE, "Lungs": []},
            ],
            [72] * 3,
        ),
    ],
    ids=[
        "copies",
        "empty alias",
        "case",
        "parts",
        "empty part",
        "alias of a part",
        "sides that never meet",
        "whole and parts",
    ],
)
def test_aliases_and_parts_are_told_apart(names, cases, expected):
    assert sizes(converted(source(names, *cases))) == expected


def test_a_helper_with_a_leading_underscore_is_not_the_structure():
    assert sizes(converted(source(["Heart"], {"heart": HERE}, {"_Heart": HERE}))) == [36, None]
