"""One case, from its outlines to its label file."""
