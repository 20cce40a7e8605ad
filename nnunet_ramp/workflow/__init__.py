"""`nnunet-ramp train`: nnU-Net's steps from a raw dataset to a report, in one call."""
