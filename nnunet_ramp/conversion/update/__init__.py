"""Bringing a converted dataset up to date with its sources."""
