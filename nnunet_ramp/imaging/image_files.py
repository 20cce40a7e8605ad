"""Where an image is kept: a file, a DICOM folder, or a part of either."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self


@dataclass(frozen=True)
class ImageFiles:
    """One image among the several that a file or a folder holds."""

    path: Path
    members: tuple[Path, ...] = ()
    """Its DICOM files, where the folder holds others too."""
    frames: tuple[int, ...] = ()
    """Its frames, where an enhanced DICOM file holds others too."""
    part: tuple[int, int] | None = None
    """Its time point and its channel, counted from 0, where the file has several."""
    label: str = ""
    """What tells it apart in a message, such as 'series 3fa91c07b2de'."""

    def __str__(self) -> str:
        return f"{self.path} ({self.label})" if self.label else str(self.path)

    @classmethod
    def of(cls, image: "Path | Self") -> Self:
        return cls(image) if isinstance(image, Path) else image

    def at(self, time: int, channel: int = 0) -> Self:
        return replace(self, part=(time, channel))


Image = Path | ImageFiles
