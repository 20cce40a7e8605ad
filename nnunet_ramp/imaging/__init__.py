"""Images and masks in space, and the files that hold them."""
