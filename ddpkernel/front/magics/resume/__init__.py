"""`%ddp resume`, in the order that it happens.

1. command.py chooses the save, or has the live state written as one, and starts new ranks.
2. plan.py says whose values each new rank gets, and which statements it runs again.
3. replay.py leads the ranks through that. Their side is rank/saves/restoring.py.
"""
