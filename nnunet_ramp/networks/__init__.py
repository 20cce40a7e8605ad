"""The networks that train beside nnU-Net's own."""
