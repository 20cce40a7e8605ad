"""Scores that respect what is annotated."""
