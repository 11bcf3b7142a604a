"""`%load_ext ddpkernel`: in another IPython kernel, the host, cells go to a ddpkernel it starts."""
