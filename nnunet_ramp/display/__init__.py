"""Slices with outlines, and the pages that hold them. It knows nothing of datasets."""
