"""Vicinal examples: equations 3 and 4 of the RAMP paper."""

import torch
from torch import Tensor

_SMALLEST_WEIGHT = 1e-30


def vicinal_example(
    images: Tensor, labels: Tensor, weights: Tensor, served: Tensor, epsilon: float = 0.0
) -> tuple[Tensor, Tensor]:
    """Mix M cases, each of which supplies the masks m_k of some structures, into one example.

        y_k = w_k m_k / (sum_j w_j m_j + epsilon),   y_0 = 1 - sum_k y_k,   x = sum_k y_k x_k + y_0 mean_k(x_k)

    A case holds one label per voxel, so the target is returned as one share per case and voxel. That keeps the cost
    independent of the number of structures.

    Args:
        images: `(M, channels, *space)`.
        labels: `(M, *space)`, 0 except on the structures that the case supplies.
        weights: w, indexed by label value. The entry for background is not used.
        served: `(M,)`, how many structures each case supplies, which is its weight in the mean.
        epsilon: 0 normalises exactly. The paper's 0.001 fades a structure with a small weight into background.

    Returns:
        The image `(channels, *space)`, and `(M, *space)` the probability of each case's label. The rest is background.
    """
    # At a small alpha, Dirichlet weights underflow float32, and a structure that overlaps nothing would vanish.
    lookup = weights.float().clamp_min(_SMALLEST_WEIGHT)
    lookup[0] = 0
    claims = lookup.index_select(0, labels.flatten().int()).view(labels.shape)
    shares = claims.div_(claims.sum(0).add_(epsilon).clamp_min_(_SMALLEST_WEIGHT))
    background = (1 - shares.sum(0)).clamp_min_(0)
    mixed = torch.zeros_like(images[0])
    for image, share, in_mean in zip(images, shares, (served / served.sum()).tolist(), strict=True):
        mixed.addcmul_(image, share.add(background, alpha=in_mean))
    return mixed, shares
