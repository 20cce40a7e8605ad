"""Reading and publishing nnU-Net datasets."""
