"""Runs one cell."""
