"""What lasts between cells."""
