"""The module that nnU-Net finds when it searches for a trainer by name.

nnU-Net imports it for every external trainer, also in other environments that inherit `nnUNet_extTrainer`, so it
imports nothing until one of our names is asked for. It defines no class: nnU-Net drops it from `sys.modules`
afterwards, and a class defined here could not be pickled for spawned workers.
"""


def __getattr__(name: str) -> type:
    if name.startswith("nnUNetTrainerRAMP"):
        from importlib import import_module, util

        if util.find_spec("nnunet_ramp") is not None:
            return getattr(import_module("nnunet_ramp.trainers"), name)
    raise AttributeError(name)
