"""Scores, model selection and label completion that respect what is annotated."""
