"""Every private name of torch and gloo that the kernel uses."""
