"""JSRT chest X-rays (Shiraishi et al. 2000) with the SCR masks (van Ginneken et al. 2006)."""

from pathlib import Path

import numpy as np
from experiment import Download, Scan, command_line, files_under, run
from PIL import Image

from nnunet_ramp import RampError

STRUCTURES = ("left_lung", "right_lung", "heart")
RAW_SIDE = 2048
RAW_WHITE = 4095


def find(images: Path, masks: Path, size: int) -> Download:
    pictures = files_under(images, r"(?P<case>JPC[LN]N\d{3})\.(img|png)")
    if not pictures:
        raise RampError(f"{images} holds no file like JPCLN001.IMG or JPCLN001.png. Name the unpacked download.")
    folders = {name: name.replace("_", "[ _]") for name in STRUCTURES}
    outlines = {
        name: files_under(masks, rf"{folder}/(?P<case>JPC[LN]N\d{{3}})\.gif") for name, folder in folders.items()
    }
    scans = []
    for case, picture in pictures.items():
        if missing := [name for name in STRUCTURES if case not in outlines[name]]:
            raise RampError(f"{masks} has no {missing[0]} mask for {case}. It must hold SCR's fold1 and fold2.")
        if picture.suffix.lower() == ".img" and picture.stat().st_size != 2 * RAW_SIDE**2:
            raise RampError(f"{picture} has {picture.stat().st_size} bytes, not {2 * RAW_SIDE**2}. Download it again.")
        scans.append(Scan(case, case, picture, {name: outlines[name][case] for name in STRUCTURES}))
    return Download("JSRT", ["X-ray"], dict.fromkeys(STRUCTURES, ()), scans, unpack=unpack, size=size)


def unpack(image: Path, folder: Path) -> list[Path]:
    """The raw files have no header, and store dense tissue as low values: the reverse of how it is displayed."""
    if image.suffix.lower() != ".img":
        return [image]
    stored = np.fromfile(image, ">u2").reshape(RAW_SIDE, RAW_SIDE)
    Image.fromarray((RAW_WHITE - stored.clip(max=RAW_WHITE)).astype(np.uint16)).save(
        folder / "image.png", compress_level=1
    )
    return [folder / "image.png"]


def main(arguments: list[str] | None = None) -> None:
    parser = command_line(__doc__, test=50)
    parser.add_argument("images", type=Path, help="holds JPCLN001.IMG and the rest, or PNG copies")
    parser.add_argument("masks", type=Path, help="holds SCR's fold1 and fold2")
    parser.add_argument("--size", type=int, default=512, help="side of the converted images (default: 512)")
    options = parser.parse_args(arguments)
    run(lambda: find(options.images, options.masks, options.size), options)


if __name__ == "__main__":
    main()
