"""The structure that an ROI's name probably stands for. Sides, margins and helpers always stay apart."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from itertools import permutations
from typing import Literal, NamedTuple, get_args

from nnunet_ramp.annotation.sides import Side, side_of, words_of
from nnunet_ramp.imaging.dicom.entries import OutlineSet
from nnunet_ramp.imaging.names import file_name, plain

Kind = Literal["organ", "other", "target", "helper"]

# Each organ's other spellings: clinical English, the short forms of AAPM's TG-263, Latin and German.
_ORGANS = {
    "bladder": "urinarybladder blase harnblase",
    "brachial_plexus": "brachialplex brachialplexs",
    "brain": "hirn gehirn",
    "brainstem": "bstem hirnstamm",
    "breast": "mamma",
    "chiasm": "chiasma opticchiasm opticchiasma",
    "cochlea": "",
    "duodenum": "",
    "eye": "eyeball globe eyeglobe auge",
    "femoral_head": "femurhead femhead headfemur huftkopf",
    "gallbladder": "gallenblase",
    "heart": "herz cor",
    "hippocampus": "",
    "kidney": "niere",
    "lacrimal_gland": "lacrimal",
    "larynx": "kehlkopf",
    "lens": "eyelens linse",
    "lips": "lippen",
    "liver": "leber",
    "lung": "lunge",
    "lungs": "bothlungs totallung totallungs lungboth lungen",
    "mandible": "mandibula unterkiefer",
    "oesophagus": "esophagus osophagus esoph oesoph",
    "optic_nerve": "opticnrv optnerve optnrv sehnerv opticus",
    "oral_cavity": "mundhohle",
    "pancreas": "pankreas",
    "parotid": "parotis",
    "parotids": "bothparotids totalparotid parotidglands",
    "pituitary": "hypophysis hypophyse",
    "prostate": "prostata",
    "rectum": "rektum",
    "seminal_vesicles": "seminalves semves",
    "spinal_canal": "spinalkanal",
    "spinal_cord": "cord spcord myelon ruckenmark",
    "spleen": "milz",
    "stomach": "magen",
    "submandibular_gland": "submandibular submand smg submandibularis",
    "thyroid": "schilddruse",
    "trachea": "",
}
_BY_SPELLING = {spelling: organ for organ, others in _ORGANS.items() for spelling in (plain(organ), *others.split())}
_FILLERS = {"gland", "glnd", "gl", "bone", "of"}
_OTHER_SIDES = dict.fromkeys(["links", "li", "gauche"], "left") | dict.fromkeys(["rechts", "re", "droite"], "right")
_TARGET = re.compile(r"(?<![a-z])[cip]tv|^(body|external|skin|patient|outercontour)$")
_HELPER = re.compile(
    r"prv|(?<![a-z])(opt|opti|optim|ring|avoid|margin|exp|expanded|minus|sub|crop|cropped|eval|help|helper|hilf|dose"
    r"|iso|isocenter|isocentre|couch|table|bolus|marker|artefact|artifact|old|copy|test|mm|cm|gy|cgy)(?![a-z])"
)


class LikelyStructure(NamedTuple):
    name: str
    """Such as 'left_parotid'."""
    kind: Kind
    """'target' is a planning target or the body's outline, which hold other structures."""
    side: Side | None = None

    @property
    def key(self) -> str:
        """Equal for the names of one structure."""
        return f" {self.name}" if self.kind == "helper" else plain(self.name)


@lru_cache(maxsize=4096)
def likely_structure(roi: str) -> LikelyStructure:
    """What the name stands for. Every word counts, so 'Cord PRV' and 'Cord+5' are not the spinal cord.

    >>> likely_structure("Lt Parotid").name, likely_structure("Glnd_Parotid_L").name
    ('left_parotid', 'left_parotid')
    """
    words = [_OTHER_SIDES.get(word, word) for word in words_of(file_name(roi))]
    side, rest = side_of(" ".join(words)), [word for word in words if not side_of(word)]
    # TG-263 starts a helper's name with z or _, and marks a part with ~. Other signs add or subtract structures.
    signed = re.search(r"^\s*(_|[xz]+[\W_A-Z])|[^\w\s.,()-]|-\s*\d", roi) or (not side and len(rest) < len(words))
    core = [word for word in rest if word not in _FILLERS]
    spellings = map("".join, permutations(core) if len(core) < 4 else [core])
    organ = next(filter(None, map(_BY_SPELLING.get, spellings)), None)
    text = " ".join(rest)
    # An organ beside a target, as in 'Parotid-PTV', is what is left of one without the other.
    mixed = _TARGET.search(text) and not _TARGET.match(text)
    if signed or not rest or (not organ and (mixed or _HELPER.search(text))):
        return LikelyStructure(" ".join(roi.casefold().split()), "helper", side)
    name = "_".join([*filter(None, [side]), *([organ] if organ else rest)])
    return LikelyStructure(name, "organ" if organ else "target" if _TARGET.search(text) else "other", side)


@dataclass(frozen=True)
class NameGroup:
    """The ROI names that probably stand for one structure."""

    structure: LikelyStructure
    names: dict[str, int]
    """How many outline sets have each, the most frequent first."""
    drawn: int
    """How many outline sets have contours under one of the names."""
    empty: int
    """How many have only the name."""


def group_names(outline_sets: Iterable[OutlineSet]) -> list[NameGroup]:
    """Organs come first, and helpers last."""
    names: dict[str, Counter[str]] = {}
    listed: Counter[str] = Counter()
    drawn: Counter[str] = Counter()
    for own in outline_sets:
        keys = {name: likely_structure(name).key for name in own.names if name.strip()}
        listed.update(set(keys.values()))
        drawn.update({key for name, key in keys.items() if name not in own.empty})
        for name, key in keys.items():
            names.setdefault(key, Counter())[name] += 1
    groups = []
    for key, counts in names.items():
        ranked = dict(sorted(counts.items(), key=lambda item: (-item[1], item[0])))
        groups.append(NameGroup(likely_structure(next(iter(ranked))), ranked, drawn[key], listed[key] - drawn[key]))
    return sorted(groups, key=_place_in_listing)


def _place_in_listing(group: NameGroup) -> tuple[int, str, str]:
    name, kind, side = group.structure
    return get_args(Kind).index(kind), name.removeprefix(f"{side}_"), name
