"""Captures what a rank prints, displays and warns."""
