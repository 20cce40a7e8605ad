"""Trained models in nnU-Net's results folder."""
