"""The kernel that Jupyter talks to. It runs no user code and never imports torch."""
