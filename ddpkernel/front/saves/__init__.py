"""The notebook's saves: where they are, and leading the ranks through writing one."""
