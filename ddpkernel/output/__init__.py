"""Turns what ranks emit into what a cell shows. No I/O: the clock is passed in."""
