"""From a user's files to an nnU-Net dataset."""
