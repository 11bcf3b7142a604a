"""Models, optimizers and schedulers after a failure."""
