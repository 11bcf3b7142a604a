"""`%ddp copy` on the sending and the receiving rank."""
