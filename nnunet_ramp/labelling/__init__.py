"""Filling in and reviewing a dataset's missing labels."""
