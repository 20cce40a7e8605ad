"""The trainers that `nnUNetv2_train -tr` finds."""

from nnunet_ramp.adapter.base import RampTrainer
from nnunet_ramp.recipe.settings import (
    DEFAULT,
    Adversarial,
    Consistency,
    ContourNoise,
    Recipe,
    RotationLimit,
    Teacher,
    Vicinal,
)


class nnUNetTrainerRAMP(RampTrainer):
    """The best recipe that we have measured, adapted to the dataset."""

    recipe = DEFAULT
    adapts = True


class nnUNetTrainerRAMP_Vicinal(RampTrainer):
    """The RAMP paper: vicinal examples only. With weak labels, its RAMP+."""

    recipe = Recipe(rotation_limit=RotationLimit(), vicinal=Vicinal(share=1, until=1))


class nnUNetTrainerRAMP_Adversarial(RampTrainer):
    """Vicinal examples with the paper's discriminator."""

    recipe = Recipe(rotation_limit=RotationLimit(), vicinal=Vicinal(share=1, until=1), adversarial=Adversarial())


class nnUNetTrainerRAMP_Marginal(RampTrainer):
    """The marginal loss alone."""

    recipe = Recipe()


class nnUNetTrainerRAMP_MeanTeacher(RampTrainer):
    """The marginal loss, and uncertainty-gated consistency under Gaussian noise (UA-MT)."""

    recipe = Recipe(teacher=Teacher(labelled_share=0.67, consistency=Consistency()))


class nnUNetTrainerRAMP_ContourNoise(RampTrainer):
    """The marginal loss, and uncertainty-gated consistency under learned contour noise."""

    recipe = Recipe(teacher=Teacher(labelled_share=0.67, consistency=Consistency(contour=ContourNoise())))


class nnUNetTrainerRAMP_Full(RampTrainer):
    """The default with every ingredient of both papers: vicinal examples, weak labels, discriminator, contour noise."""

    recipe = nnUNetTrainerRAMP.recipe_with(adversarial=True, teacher={"consistency": {"contour": {"supervised": True}}})
    adapts = True
