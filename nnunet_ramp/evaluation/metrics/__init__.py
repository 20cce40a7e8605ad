"""The measures themselves, on arrays and numbers."""
