"""Records collectives, and aborts and rebuilds process groups."""
