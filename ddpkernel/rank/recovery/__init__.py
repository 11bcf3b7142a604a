"""Takes snapshots of this rank's collectives, aborts them, and repairs its groups and models.

One failure, as a rank sees it (front/supervise/supervisor.py has the front's side):

    Execute           main thread     the cell runs, and the intercept logs each operation
    GetSnapshot       control thread  repeated, while the front looks for a verdict
    MeetAt            control thread  a rank that trains stops at a whole step (training/steps.py)
    Halt              control thread  arms the interrupt, then starts the release thread
                      release thread  aborts the groups that the cell waits on, until it ends
    CheckGroups       main thread     the last snapshot, from which the front plans
    RepairGroups      main thread     gives each broken group a substitute
    GetTrainingState  main thread     each model's state, from which the front plans again
    ResetModels       main thread     discards half-done steps

Invariants:

- The control thread never waits for the main one, so a blocked rank still answers.
- The interrupt is armed before any abort. An aborted NCCL call returns garbage and no error, and
  the user's code must not get to use that.
- An abort holds `Groups.lock`, and checks the token under it, so a late one can't hit a new group.
- Repairing groups touches no object of the user's, so no broken model can keep them broken.
- Every wait in a repair can be halted. What can't be, runs on a thread that can be left behind.
"""
