"""A Jupyter kernel that runs a notebook on N PyTorch ranks."""

__version__ = "0.2.0"
