"""The page on a dataset, before training."""
