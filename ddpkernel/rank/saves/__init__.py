"""Writes the variables to a save, and brings them back."""
