"""Train one nnU-Net from scans that were each labelled for only some structures, or not at all.

Every Python start imports this module through `nnunet_ramp.pth`, so it loads the public functions only on use.
"""

import os

_PUBLIC = {
    "RampError": "errors",
    "annotate": "conversion.annotate",
    "complete": "labelling.complete",
    "configure": "training.configure",
    "convert": "conversion.convert",
    "evaluate": "evaluation.evaluate",
    "export": "prediction.export",
    "find_best": "selection.find_best",
    "inspect": "report.dataset.inspect",
    "merge": "conversion.merge",
    "prepare": "prediction.prepare",
    "restore": "prediction.restore",
    "run_demo": "demo.run",
    "write_fingerprint": "storage.dataset.ct_window",
    "write_report": "report.models.page",
}


def register() -> None:
    """Let nnU-Net find our trainers in this process and its children.

    An ordinary install does this at start-up. Call it after `pip install --target`, or in a notebook that was
    already running. The user's own folders in `nnUNet_extTrainer` stay, after ours.
    """
    beside_package = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    installed = os.path.join(beside_package, "nnunet-ramp-trainers")
    folder = installed if os.path.isdir(installed) else os.path.join(beside_package, "trainers")
    variable = "nnUNet_extTrainer"
    others = [path for path in os.environ.get(variable, "").split(os.pathsep) if path and path != folder]
    os.environ[variable] = os.pathsep.join([folder, *others])


def __getattr__(name: str) -> object:
    if name not in _PUBLIC:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from importlib import import_module

    return getattr(import_module(f"{__name__}.{_PUBLIC[name]}"), name)


def __dir__() -> list[str]:
    return sorted([*_PUBLIC, "register"])
