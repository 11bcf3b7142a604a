"""Runs notebooks as regression tests, and exports them for torchrun."""
