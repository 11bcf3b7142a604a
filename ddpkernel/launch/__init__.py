"""Starts agents on other machines with ipyparallel's launchers, in a process of its own."""
