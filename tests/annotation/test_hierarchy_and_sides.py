import pytest
from hypothesis import given
from hypothesis import strategies as st

from nnunet_ramp.annotation.hierarchy import Hierarchy
from nnunet_ramp.annotation.sides import may_be_the_same, side_of


@given(st.lists(st.integers(0, 20), min_size=1, max_size=8))
def test_a_declared_tree_gives_each_structure_its_ancestors_closest_first(draws):
    parents = {str(child): str(draw % child) for child, draw in enumerate(draws, 1)}
    names = ["0", *parents]
    parts = {name: [child for child, parent in parents.items() if parent == name] for name in names}
    declared = Hierarchy.declared(names, parts)
    by_values = Hierarchy.of_values({name: [int(part) for part in (name, *declared.inside(name))] for name in names})
    for name in names:
        line = [name]
        while line[-1] in parents:
            line.append(parents[line[-1]])
        assert declared.around(name) == by_values.around(name) == line[1:]
    assert declared.crossing() == []


def test_regions_that_overlap_without_nesting_cross():
    assert Hierarchy.of_values({"a": (1, 2), "b": (2, 3), "c": (2,), "d": (4,)}).crossing() == [("a", "b")]


@pytest.mark.parametrize(
    ("side", "names"),
    [
        ("left", ["Femur_Lt", "leftLung", "LEFTKIDNEY", "Parotid L", "LV", "ren_sinister"]),
        ("right", ["Rt Parotid", "kidney_right", "RA", "Lung-R"]),
        (None, ["L3", "vertebra_L5", "cleft", "liver", "lungs_left_and_right"]),
    ],
)
def test_the_side_in_a_name(side, names):
    assert {name: side_of(name) for name in names} == dict.fromkeys(names, side)


@pytest.mark.parametrize(
    ("same", "pairs"),
    [
        (True, "lungs:left_lung left_ball:ball_left Parotid_L:Lt_Parotid LV:left_ventricle kidneys:Kidney_R"),
        (True, "eyes:eye_l lens:lens_left lenses:Lens_R ovaries:left_ovary cochleae:Cochlea_L femurs:Femur_Lt"),
        (False, "left_lung:right_lung LV:LA rib_left_1:rib_left_2 L3:L4 bladder:gall_bladder T1:L1 ilium:ileum"),
    ],
)
def test_names_that_may_mean_one_anatomy(same, pairs):
    assert [pair for pair in pairs.split() if may_be_the_same(*pair.split(":")) != same] == []
