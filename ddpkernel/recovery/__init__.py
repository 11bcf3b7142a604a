"""Decides whether ranks are stuck, and what to do about it. No I/O."""
