"""The maths: tensors in, tensors out, with no files and no hidden randomness."""
