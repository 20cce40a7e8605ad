"""The way back for the drafts that `suggest` writes: corrected ones are real labels, and untouched ones a model's."""
