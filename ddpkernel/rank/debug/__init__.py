"""debugpy, pdb and input() on a rank."""
