"""The recipe: one field per ingredient, where None is off. docs/reference/recipe.md explains each setting."""

import math
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PlainSerializer, model_validator

Share = Annotated[float, Field(ge=0, le=1)]
Size = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Count = Annotated[int, Field(ge=1)]
# JSON has no infinity, and pydantic reads the word back as a number.
Concentration = Annotated[float, Field(gt=0), PlainSerializer(lambda alpha: "inf" if math.isinf(alpha) else alpha)]


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Muon(Settings):
    learning_rate: Size = 0.01
    weight_decay: Size = 0.05
    warm_up: Share = 0.03
    full_rate_steps: Count = 4000
    cpu_block: Count = 96


class Rescue(Settings):
    weight: Size = 0.5
    below: Annotated[float, Field(gt=0, le=1)] = 0.3
    after: Annotated[int, Field(ge=0)] = 100


class Vicinal(Settings):
    alpha: Concentration = 0.1
    share: Share = 0.5
    until: Share = 0.6
    max_cases: Count = 4
    epsilon: Size = 0.0
    weak_labels: bool = True


class Prior(Settings):
    foreground: Annotated[float, Field(gt=0, lt=1)] = 0.05


class RotationLimit(Settings):
    degrees: Annotated[float, Field(ge=0, le=180)] = 15.0


class Balance(Settings):
    power: Share = 1.0


class Distortion(Settings):
    shift: Annotated[float, Field(ge=0, le=0.5)] = 0.04
    bend: Annotated[float, Field(ge=0, le=0.5)] = 0.1
    shading: Size = 0.7
    min_gamma: Annotated[float, Field(gt=0, le=1)] = 0.7
    max_gamma: Annotated[float, Field(ge=1, allow_inf_nan=False)] = 1.5
    gain: Share = 0.25
    noise: Size = 0.1


class Adversarial(Settings):
    weight: Size = 0.001
    learning_rate: Size = 1e-4


class RegionMixing(Settings):
    share: Share = 0.5
    min_side: Share = 1 / 3
    max_side: Share = 0.75

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.min_side > self.max_side:
            raise ValueError("min_side must not exceed max_side")
        return self


class Completion(Settings):
    start: Share = 0.3
    every: Count | Literal["auto"] = "auto"
    confidence: Share = 0.75
    min_dice: Share = 0.5
    weight: Size = 2.0
    mixing: RegionMixing | None = RegionMixing()


class ContourNoise(Settings):
    scale: Size = 0.3
    learning_rate: Size = 1e-3
    supervised: bool = False


class Consistency(Settings):
    passes: Count = 2
    weight: Size = 10.0
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.1
    noise: Size = 0.1
    distorted: bool = True
    contour: ContourNoise | None = None


class Teacher(Settings):
    decay: Share = 0.96
    labelled_share: Annotated[float, Field(gt=0, lt=1)] = 0.5
    completion: Completion | None = None
    consistency: Consistency | None = None

    @model_validator(mode="after")
    def _check_purpose(self) -> Self:
        if self.completion is None and self.consistency is None:
            raise ValueError("a teacher needs completion or consistency; to do without both, set teacher=off")
        return self


class Recipe(Settings):
    """The marginal loss, which is always on, and whatever is added to it."""

    epochs: Count | Literal["auto"] = 1000
    steps_per_epoch: Count = 250
    validation_steps: Count = 50
    seed: Annotated[int, Field(ge=0, lt=2**31)] | None = None
    continue_from: Annotated[str, Field(pattern=r"^(Dataset[^/\\]+/)?[^/\\]+$")] | None = None
    """A model's name, and never a path, since checkpoints hold the recipe."""
    mirroring: Literal["auto"] | bool = "auto"
    bfloat16: bool = True
    muon: Muon | None = None
    rescue: Rescue | None = None
    prior: Prior | None = None
    rotation_limit: RotationLimit | None = None
    balance: Balance | None = None
    distortion: Distortion | None = None
    vicinal: Vicinal | None = None
    adversarial: Adversarial | None = None
    teacher: Teacher | None = None

    @property
    def completion(self) -> Completion | None:
        return self.teacher.completion if self.teacher else None

    @property
    def consistency(self) -> Consistency | None:
        return self.teacher.consistency if self.teacher else None


DEFAULT = Recipe(
    epochs="auto",
    muon=Muon(),
    rescue=Rescue(),
    prior=Prior(),
    rotation_limit=RotationLimit(),
    balance=Balance(),
    distortion=Distortion(),
    vicinal=Vicinal(),
    teacher=Teacher(completion=Completion()),
)
"""What `nnUNetTrainerRAMP` starts from, before it drops what the dataset has no use for."""
