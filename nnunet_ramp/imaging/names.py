"""Names as people type them, and as files can carry them."""

import re
import unicodedata
from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import lru_cache

from nnunet_ramp.errors import RampError, some_of

ENDINGS = r"\.(?:nii(?:\.gz)?|nrrd|nhdr|mh[ad]|gipl|png|tiff?|gif|bmp|jpe?g|dcm|ima)"
ENDING = re.compile(rf"(\.seg)?{ENDINGS}$", re.IGNORECASE)
_MODALITIES = {
    **dict.fromkeys(["ct", "cbct"], ("CT",)),
    **dict.fromkeys(["pet", "pt", "suv"], ("PT",)),
    **dict.fromkeys(["mr", "mri"], ("MR",)),
    **dict.fromkeys(["xr", "xray", "cxr", "cr", "dx", "radiograph"], ("CR", "DX", "RG")),
    **dict.fromkeys(["us", "ultrasound"], ("US",)),
    **dict.fromkeys(["nm", "spect"], ("NM",)),
    **dict.fromkeys(["mg", "mammogram"], ("MG",)),
}
# The first that a text names is its contrast: a 'T2 FLAIR' is no T2, and a 'DWI ADC' no DWI.
_CONTRASTS = ("flair", "adc", "dwi", "swi", "stir", "t1", "t2")


@lru_cache(maxsize=16384)
def plain(name: str) -> str:
    """What two spellings of a name share: all but letter case, spaces, hyphens and underscores."""
    return re.sub(r"[\s_-]", "", unicodedata.normalize("NFKC", name).casefold())


def fits(text: str, pattern: str) -> bool:
    """Whether the text is spelt like the pattern, in which * stands for any text and ? for one letter.

    With wildcards, separators still count: '*_L' fits 'Parotid L', but not 'Canal'.

    >>> fits("Lt-Parotid", "lt parotid"), fits("GTV_2", "gtv*")
    (True, True)
    """
    if not has_wildcard(pattern):
        # In radiotherapy, a leading underscore marks a helper.
        return plain(text) == plain(pattern) and text.startswith("_") == pattern.startswith("_")
    text, pattern = (re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFKC", own).casefold()) for own in (text, pattern))
    return fnmatchcase(text.strip(), pattern.strip().replace("[", "[[]"))


def matching_names(names: Sequence[str], key: str) -> list[int]:
    """The positions of the names that are spelt exactly as `key`, or else of those that fit it."""
    exact = [index for index, name in enumerate(names) if name == key]
    alike = exact or [index for index, name in enumerate(names) if fits(name, key)]
    if len(spellings := {names[index] for index in alike}) > 1 and not has_wildcard(key):
        raise RampError(f"has {some_of(sorted(spellings))}, which all match '{key}'. Map the exact one.")
    return alike


def has_wildcard(pattern: str) -> bool:
    return "*" in pattern or "?" in pattern


def are_colours(channels: Sequence[str]) -> bool:
    """Whether these channels are the red, green and blue of one picture."""
    return len(channels) > 1 and {"r", "g", "b", "red", "green", "blue", "rgbto01"}.issuperset(map(plain, channels))


def modalities_of(channel: str) -> tuple[str, ...]:
    """DICOM's codes for a channel of this name, such as ('MR',) for 'T1c'. None are known for 'nuclei'."""
    return _MODALITIES.get(plain(channel), ("MR",) if contrast_in(channel) else ())


def contrast_in(text: str) -> str:
    """The MR contrast that a channel's name or a series' description mentions, if any."""
    return next((name for name in _CONTRASTS if starts_a_word(name, text)), "")


def starts_a_word(name: str, text: str) -> bool:
    """Whatever separates the name's letters there: 't1c' starts a word of 'Ax T1 C+'."""
    return bool(re.search("(?<![a-z0-9])" + r"[\W_]*".join(map(re.escape, plain(name))), text, re.IGNORECASE))


def file_name(text: str) -> str:
    """`text` without accents, and with underscores for whatever a path or nnU-Net might take for syntax."""
    letters = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFD", text))
    return re.sub(r"[^\w-]", "_", unicodedata.normalize("NFC", letters))


def is_clutter(name: str) -> bool:
    """Whether this is a file that an operating system or an editor left behind."""
    return name.startswith((".", "~$")) or name.casefold() in ("thumbs.db", "desktop.ini", "__macosx", "dicomdir")
