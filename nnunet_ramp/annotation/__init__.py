"""What each case is labelled for, as plain validated data."""
