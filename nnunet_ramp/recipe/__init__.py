"""How to train, as plain validated data."""
