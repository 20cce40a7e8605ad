"""Accuracy and speed benchmarks. They are not installed with the package."""
