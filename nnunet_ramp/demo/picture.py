"""New scans beside their truth and each method's prediction."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.patches import Patch

from nnunet_ramp.annotation.colours import structure_colours
from nnunet_ramp.annotation.labels import LabelScheme
from nnunet_ramp.demo.phantom import STRUCTURES
from nnunet_ramp.display.overlays import draw_slice, outlines
from nnunet_ramp.imaging.formats.readers import read_raster

_SHOWN = 5


def draw_comparison(scans: Path, rows: Mapping[str, Path], output: Path) -> None:
    """`rows` holds a title and a folder of label maps each. The first scans are shown, not the most flattering."""
    scheme = LabelScheme({name: (value,) for value, name in enumerate(STRUCTURES, start=1)})
    figure = Figure(figsize=(2 * _SHOWN, 2.3 * len(rows) + 0.4), layout="constrained")
    for strip, (title, folder) in zip(figure.subfigures(len(rows), squeeze=False)[:, 0], rows.items(), strict=True):
        strip.suptitle(title, x=0.005, horizontalalignment="left", fontweight="bold")
        for axes, scan in zip(strip.subplots(1, _SHOWN), sorted(scans.glob("*.nii.gz")), strict=False):
            image, labels = (read_raster(path).voxels[0] for path in (scan, folder / scan.name))
            draw_slice(axes, image, outlines(scheme, labels))
    key = [Patch(color=colour, label=name) for name, colour in structure_colours(STRUCTURES).items()]
    figure.legend(handles=key, loc="outside lower center", ncols=len(key), frameon=False)
    figure.savefig(output, dpi=100)
