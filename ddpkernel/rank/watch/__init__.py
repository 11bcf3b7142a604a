"""Observes training for the front, which looks for mistakes that raise nothing.

Nothing here communicates, draws a random number, or waits for the device during a step.
"""
