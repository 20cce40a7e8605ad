"""The curves and sample pictures that a training leaves in its fold."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from matplotlib import colormaps, style
from matplotlib.figure import Figure
from torch import Tensor

_LABEL_PANELS = ("labels", "its labels", "completed labels")
_MAP_PANELS = ("uncertainty", "contour noise")
_NEW_SAMPLE_PANELS = ("sample", "student's view", "teacher's input")


def plot_terms(curves: Mapping[str, Sequence[float]], path: Path) -> None:
    figure = Figure(figsize=(7, 2 * len(curves) + 0.5), layout="constrained")
    with _small_type():
        panels = figure.subplots(len(curves), sharex=True, squeeze=False)[:, 0]
        for panel, (name, values) in zip(panels, curves.items(), strict=True):
            panel.plot(values, marker=".")
            panel.set_title(name.replace("_gate", ": share of open voxels that pass the gate").replace("_", " "))
        panels[-1].set_xlabel("epoch")
        figure.savefig(path, dpi=80)


def draw_samples(pictures: Mapping[str, Tensor], path: Path) -> None:
    """Each sample with its labels or maps beside it; of a volume, the slice where the panel after it shows most."""
    names = list(pictures)
    figure = Figure(figsize=(2.6 * len(names), 2.9), layout="constrained")
    with _small_type():
        depth = 0
        for index, (panel, name) in enumerate(zip(figure.subplots(1, len(names)), names, strict=True)):
            values = pictures[name].float().cpu()
            if values.ndim == 4:
                if name in _NEW_SAMPLE_PANELS:
                    depth = int(pictures[names[index + 1]].sum((0, 2, 3)).argmax())
                values = values[:, depth]
            if name in _LABEL_PANELS:
                panel.imshow(_coloured(values).numpy())
            elif name in _MAP_PANELS:
                panel.imshow(values[0].numpy(), cmap="magma", vmin=0, vmax=1)
            else:
                panel.imshow(values[0].numpy(), cmap="gray")
            panel.set_title(name)
            panel.set_axis_off()
        path.parent.mkdir(exist_ok=True)
        figure.savefig(path, dpi=80)


def _coloured(probabilities: Tensor) -> Tensor:
    palette = colormaps["tab10"]
    colours = probabilities.new_tensor([palette(index % palette.N)[:3] for index in range(len(probabilities))])
    return (probabilities.permute(1, 2, 0) @ colours).clamp(0, 1)


def _small_type() -> AbstractContextManager[None]:
    """nnU-Net's own plot leaves poster-sized type in matplotlib's settings."""
    return style.context("default")
