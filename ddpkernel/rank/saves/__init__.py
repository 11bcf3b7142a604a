"""Saves the training state, loads it, and replays the statements that built it."""
