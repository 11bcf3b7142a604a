"""A Jupyter kernel that runs a notebook on N PyTorch ranks."""

__version__ = "0.2.0"


class TrainingWarning(UserWarning):
    """Training runs without an error, and what the ranks did shows that its result is wrong."""
