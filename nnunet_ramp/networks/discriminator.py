"""A residual convolutional network that tells label maps from predictions."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn.functional import leaky_relu

_SLOPE = 0.2


class Discriminator(nn.Module):
    """Maps `(B, K, *space)` probabilities to one logit per coarse patch.

    It halves the grid where the planned U-Net does, at the width of the stage before, so it costs a small part of the
    U-Net. It has no normalisation, which would couple samples and DDP ranks.
    """

    def __init__(self, structures: int, features: Sequence[int], strides: Sequence[Sequence[int]]) -> None:
        super().__init__()
        convolution = nn.Conv2d if len(strides[0]) == 2 else nn.Conv3d
        widths = [structures, *(max(4, width // 2) for width in features[:-1])]
        self.blocks = nn.Sequential(
            *[_Block(convolution, *stage) for stage in zip(widths[:-1], widths[1:], strides[1:], strict=True)]
        )
        self.verdict = convolution(widths[-1], 1, 1)

    def forward(self, probabilities: Tensor) -> Tensor:
        return self.verdict(self.blocks(probabilities))


class _Block(nn.Module):
    def __init__(self, convolution: type[nn.Module], inputs: int, outputs: int, stride: Sequence[int]) -> None:
        super().__init__()
        self.down = convolution(inputs, outputs, 3, tuple(stride), 1)
        self.residual = convolution(outputs, outputs, 3, 1, 1)

    def forward(self, features: Tensor) -> Tensor:
        features = leaky_relu(self.down(features), _SLOPE)
        return leaky_relu(features + self.residual(features), _SLOPE)
