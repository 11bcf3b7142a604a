"""Compares ranks and finds the straggler, from what each reports. No I/O."""
