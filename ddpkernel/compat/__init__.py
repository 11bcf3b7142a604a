"""Probes for what the installed Jupyter libraries offer. Those for torch are in rank/compat."""
