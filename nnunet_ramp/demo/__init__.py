"""A synthetic dataset, taken through the real commands beside stock nnU-Net."""
