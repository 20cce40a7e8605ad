"""One reader per file format. Each gives arrays of slices, rows and columns, with their place in space."""
