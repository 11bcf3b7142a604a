"""Finds, digests and pickles what the user's variables hold."""
