"""`%ddp compare` and `%%ddp profile` on a rank."""
