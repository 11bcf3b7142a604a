"""Sends output to the client."""
