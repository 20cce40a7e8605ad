"""nnU-Net's trainer hooks, translated to ours."""
