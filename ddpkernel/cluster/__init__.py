"""Starts the controller and host agents, and holds the channels to ranks."""
