"""Whether `%ddp continue` ends as an undisturbed run does, and what following a run costs."""

import os
import random
import statistics
import tempfile
import time
from collections import Counter
from pathlib import Path

from accidents import FATAL, LIVE, Trials
from harness import PRELOADED, Kernel
from loops import LOOPS, MODELS

CASES = [*((name, "DDP") for name in LOOPS), *(("epochs", model) for model in list(MODELS)[1:])]
KILLS = """
import os
def die():
    mark = f'died {len(history)}'
    if KILLS and 3 <= len(history) <= 201 and len(history) % 2 and rank == len(history) % 4 // 2 and not os.path.exists(mark):
        open(mark, 'w').close(); os.kill(os.getpid(), 9)
"""
RUN = """
for epoch in range(51):
    for x in loader:
        die()
        opt.zero_grad(); loss = model(x.to(device)).square().mean(); loss.backward()
        opt.step(); history.append(loss.item())
print(digest(model, opt, history))
"""
TIGHT = """
import time
def double(x): return 2 * x
def tight():
    total, began = 0, time.perf_counter()
    for i in range(1_000_000):
        total += double(i)
    return time.perf_counter() - began
plain = dict(globals()); exec(compile(__import__('inspect').getsource(tight), 'plain', 'exec'), plain)
pairs = [(tight(), plain['tight']()) for _ in range(15)]
print(f"{min(a for a, _ in pairs) / min(b for _, b in pairs):.3f}")
"""


def in_a_folder(**environment):
    folder = Path(tempfile.mkdtemp())
    return folder, Kernel(2, cwd=folder, JPY_SESSION_NAME=str(folder / "nb.ipynb"), **environment)


def accidents():
    """One in ten is a kill, since those take longest. SHARE=0/2 runs half of the cases."""
    each = -(-int(os.environ.get("FAULTS", 1000)) // len(CASES))
    share, shares = map(int, os.environ.get("SHARE", "0/1").split("/"))
    total = Counter()
    for name, model in CASES[share::shares]:
        folder, kernel = in_a_folder(PYTHONPATH=PRELOADED)
        chance, verdicts = random.Random(f"{name} {model}"), Counter()
        with kernel:
            trials = Trials(kernel, folder, name, model)
            for at in range(each):
                kind = FATAL[at // 10 % 2] if at % 10 == 9 else LIVE[at % 3]
                outcome = trials.one(kind, chance.randint(*trials.training), chance.randrange(2))
                verdicts[outcome.verdict] += 1
                if outcome.verdict in ("silent", "broken", "refused"):
                    print(outcome.verdict, outcome.story)
        print(f"{name}, {model}: {dict(verdicts)}")
        total += verdicts
    print(f"{total.total()} accidents: {dict(total)}")


def many_kills():
    """They begin after the first save that shows the ranks to have values of their own."""
    results = []
    for kills in (False, True):
        _, kernel = in_a_folder()
        with kernel:
            kernel.run("%ddp start --retries 100 --save-every 1")
            kernel.run(f"{LOOPS['epochs'].cells()[0]}KILLS = {kills}{KILLS}")
            began = time.monotonic()
            results.append(kernel.finish(kernel.submit(RUN), 3000))
    plain, killed = results
    verdict = "equal to" if killed.stdout.endswith(plain.stdout) else "NOT equal to"
    print(
        f"{killed.stdout.count('Trying again')} kills in {time.monotonic() - began:.0f} s, and "
        f"the result is {verdict} an undisturbed run's{killed.traceback}"
    )


def continue_cost():
    _, kernel = in_a_folder()
    with kernel:
        print(f"A tight loop takes {kernel.run(f'%%rank 0{TIGHT}').text.strip()} times as long")
        kernel.run(LOOPS["epochs"].cells()[0] + "KILLS = False" + KILLS)
        source, seconds = RUN.replace("51", "10**6").replace("die()", "print('batch!')"), []
        for _ in range(10):
            began, cell = time.monotonic(), kernel.submit(source)
            kernel.until(lambda cell=cell: "batch!" in cell.text)
            seconds.append(time.monotonic() - began)
            kernel.interrupt()
            kernel.failed(cell, "KeyboardInterrupt")
            source = "%ddp continue"
        print(f"After Stop, the next batch shows in {statistics.median(seconds[1:]):.2f} s")


BENCHMARKS = (accidents, many_kills, continue_cost)
