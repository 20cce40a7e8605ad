from itertools import combinations

import pytest

from nnunet_ramp.conversion.sources.roi_names import likely_structure

GROUPS = {
    "left_parotid": ["Parotid_L", "Lt Parotid", "L parotid gland", "LEFT-PAROTID", "ParotidL", "Parotis li"],
    "right_parotid": ["Parotid_R", "RT PAROTID", "Glnd_Parotid_R", "RightParotid", "Parotid (right)"],
    "parotid": ["Parotid"],
    "parotids": ["Parotids", "Both parotids"],
    "brainstem": ["BrainStem", "Brain Stem", "BRAINSTEM", "Hirnstamm"],
    "brain": ["Brain"],
    "spinal_cord": ["SpinalCord", "Cord", "cord spinal", "Rückenmark"],
    "spinal_canal": ["SpinalCanal"],
    "oesophagus": ["Esophagus", "Ösophagus"],
    "mandible": ["Bone_Mandible", "mandible"],
    "left_optic_nerve": ["OpticNrv_L", "Lt optic nerve", "Nerve_Optic_L"],
    "left_adrenal": ["Adrenal_L", "left adrenal"],
    "gtv": ["GTV", "gtv"],
    "gtv_1": ["GTV1", "GTV 1"],
    "gtv_2": ["GTV2"],
}
HELPERS = [
    *("SpinalCord_PRV", "SpinalCord_PRV05", "PRV cord", "Cord+5", "Cord-5", "Cord 5mm", "Cord exp", "BrainStemPRV"),
    *("zParotid_L", "z_parotid_l", "_Parotid_L", "Parotid_L_opt", "Parotid_R_opt", "Parotid_L-PTV", "Parotid_L~"),
    *("Parotid L+R", "Parotid_L_R", "Ring", "CouchSurface"),
]


@pytest.mark.parametrize("structure", GROUPS)
def test_spellings_of_a_structure_are_grouped(structure):
    assert {likely_structure(name).name for name in GROUPS[structure]} == {structure}
    assert all(likely_structure(name).kind != "helper" for name in GROUPS[structure])


def test_sides_margins_and_helpers_are_never_joined():
    names = [*(own[0] for own in GROUPS.values()), *HELPERS, "Cord_03", "Parotid_L1", "PTV70", "PTV_54"]
    assert [pair for pair in combinations(names, 2) if len({likely_structure(own).key for own in pair}) == 1] == []
    assert [name for name in HELPERS if likely_structure(name).kind != "helper"] == []
