"""A run's position is its stack of loops: following it, and going in again at it.

    marking.py     adds marks to the loops that may train, as the user's code is compiled
    marks.py       what those marks call
    tracker.py     takes a note (state/notes.py) at each place from which the run could go on
    positions.py   turns a note into a position, or says why there is none
    routes.py      finds the way down to a place, and what runs twice on it (repeats.py)
    entering.py    goes in again, through variants of the user's code (variants.py)
    handlers.py    serves the front, and holds the position between cells

Notes are taken at the top of the first iteration after each step, and before each statement of
what follows a step that may take long or communicate. When a cell fails, each rank reports its
notes, and the front chooses one on each with no collective between them. Nothing goes back until
`%ddp continue`, so the user sees the variables as the accident left them.

No step runs again. Of the lines above a loop only the `with`s around it do, and what the user has
since added to its function.
"""
