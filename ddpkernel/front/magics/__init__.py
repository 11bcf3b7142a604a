"""The `%ddp` commands, one to a file."""
