"""A start at which a network already expects structures to be rare."""

import math
from typing import Any

import torch


@torch.no_grad()
def start_at_prior(network: Any, foreground: float, regions: bool) -> None:
    """Set the biases of every output so that all structures together get about this probability.

    From equal odds, nnU-Net's momentum overshoots towards background, and small structures take long to come back.
    """
    for head in network.decoder.seg_layers:
        structures = head.out_channels - (not regions)
        head.bias.zero_()[-structures:] = math.log(foreground / structures / (1 - foreground))
