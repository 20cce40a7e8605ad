"""nnU-Net's files and folders."""
