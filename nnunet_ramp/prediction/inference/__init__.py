"""One model run on one image, as nnU-Net runs it, without ever holding the outputs of the whole image."""
