"""Names as people type them, and as files can carry them."""

import re
import unicodedata

ENDINGS = r"\.(?:nii(?:\.gz)?|nrrd|nhdr|mh[ad]|gipl|png|tiff?|gif|bmp|jpe?g|dcm|ima)"
ENDING = re.compile(rf"(\.seg)?{ENDINGS}$", re.IGNORECASE)


def plain(name: str) -> str:
    """What two spellings of a name share: all but letter case, spaces, hyphens and underscores."""
    return re.sub(r"[\s_-]", "", unicodedata.normalize("NFKC", name).casefold())


def file_name(text: str) -> str:
    """`text` without accents, and with underscores for whatever a path or nnU-Net might take for syntax."""
    letters = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFD", text))
    return re.sub(r"[^\w-]", "_", unicodedata.normalize("NFC", letters))


def is_clutter(name: str) -> bool:
    """Whether this is a file that an operating system or an editor left behind."""
    return name.startswith((".", "~$")) or name.casefold() in ("thumbs.db", "desktop.ini", "__macosx", "dicomdir")
