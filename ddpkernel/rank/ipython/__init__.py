"""Running a cell in the rank's IPython. Spawned workers import this package, so keep it empty."""
