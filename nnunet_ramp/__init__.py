"""Train one nnU-Net from scans that were each labelled for only some structures, or not at all.

Every Python start imports this module through `nnunet_ramp.pth`, so it loads the public names only on use.
`__init__.pyi` is the one list of them, for type checkers and for this loading alike.
"""

import os

__version__ = "0.3.2"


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
    from lazy_loader import attach_stub

    load, _, names = attach_stub(__name__, __file__)
    return sorted([*names, "register"]) if name == "__all__" else load(name)


def __dir__() -> object:
    return __getattr__("__all__")
