"""The page on a dataset's trained models."""
