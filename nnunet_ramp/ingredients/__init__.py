"""Mixers and loss terms. None sees the trainer or another term."""
