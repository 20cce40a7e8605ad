"""From a recipe to batches and the one training step."""
