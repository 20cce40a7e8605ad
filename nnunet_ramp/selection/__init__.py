"""Choosing the best model, ensemble and postprocessing."""
