"""Text and HTML for people. No I/O."""
