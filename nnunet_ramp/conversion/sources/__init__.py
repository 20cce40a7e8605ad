"""The sources file, and the cases that each kind of source holds."""
