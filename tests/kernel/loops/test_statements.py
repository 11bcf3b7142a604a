"""Training in the middle of a statement goes on exactly, says what differs, or is refused."""

import sys

import pytest
from loops import SETUP

BUILD = """
model = DDP(nn.Linear(1, 1).to(device)); opt = torch.optim.Adam(model.parameters(), 0.01)
data, out, ids, count = [1.0, 2.0, 3.0, 4.0], [], list(range(9)), 0
shuffled = DataLoader(data, None, shuffle=True, generator=torch.Generator().manual_seed(0))
def boom(where):
    if bad == where and rank == 1 and count == 2 + (where != 'before'):
        raise ValueError
def learn(x):
    global count
    boom('before')
    opt.zero_grad(); model(torch.tensor([float(x)], device=device)).square().sum().backward()
    opt.step()
    count += 1
    boom('after')
    return float(x)
def quietly(x):
    global count
    opt.zero_grad(); model(torch.tensor([x], device=device)).square().sum().backward(); opt.step()
    count += 1
def weight(): return model.module.weight.item()
def learning():
    for x in data: yield learn(x)
class Meter:
    sum = 0
    def update(self, x):
        boom('at once')
        self.sum += x
        boom('midway')
meter = Meter()
"""
STATE = "print(rank, out, ids, count, meter.sum, digest(model, opt))"
FOR = "for x in data:\n    "
KNOWS_COLUMNS = sys.version_info >= (3, 11)  # 3.10 can't tell the parts of one line apart
THEN = "; " if KNOWS_COLUMNS else "\n    "


def broken(kernel, code, where):
    """Returns the cell that goes on from that accident, and an undisturbed run's state."""
    kernel.run(f"%reset -f\n%ddp save --every off\n{SETUP}{BUILD}bad = None\n{code}")
    expected = kernel.run(STATE).stdout
    kernel.run(f"%reset -f\n{SETUP}{BUILD}bad = {where!r}")
    kernel.fail(code, "ValueError")
    return kernel.attempt("bad = None\n%ddp continue"), expected


@pytest.mark.parametrize(
    ("code", "where"),
    [
        (FOR + "out.append((x, learn(x), weight()))", "after"),
        (FOR + "out.append((weight(), learn(x)))", "before"),
        (f"{FOR}quietly(x){THEN}meter.update(x)", "at once"),
        (FOR + "learn(x); meter.update(x)", "midway"),
        (FOR + "quietly(x); out.append(x), meter.update(x)", "midway"),
        (
            "out = [(i, round(learn(x))) for i, x in enumerate(data[:2]) for _ in range(2)]",
            "before",
        ),
        ("out = {x: learn(x) for x in tqdm(data, disable=True)}", "before"),
    ],
)
def test_it_is_exact(kernel, code, where):
    cell, expected = broken(kernel, code, where)
    assert not cell.ename and "may differ" not in cell.stdout, cell.stdout + cell.traceback
    assert kernel.run(STATE).stdout == expected


@pytest.mark.parametrize(
    ("code", "where", "said"),
    [
        (FOR + "out.append((ids.pop(0), learn(x)))", "after", "`ids.pop(0)` is computed again"),
        (FOR + "out.append((count, learn(x)))", "after", "`count` is computed again"),
        ("out = [(learn(x), weight()) for x in data]", "before", "`weight()` is computed again"),
        (f"{FOR}quietly(x){THEN}meter.update(x)", "midway", "Meter.update() had begun its work"),
    ],
)
def test_it_names_what_runs_twice(kernel, code, where, said):
    cell, _ = broken(kernel, code, where)
    assert f"It may differ from an undisturbed run: {said}" in cell.stdout, cell.traceback
    assert kernel.run("count").text == "4\n"


@pytest.mark.parametrize(
    ("code", "where", "why"),
    [
        ("out = [learn(x) for x in shuffled]", "before", "can't go through its items again"),
        ("out = [learn(x) for _, x in enumerate(shuffled)]", "after", "through its items again"),
        ("out = [learn(x) for _ in range(2) for x in shuffled]", "before", "its items again"),
        ("for x in map(learn, data): out.append(x)", "before", "which can't be made again"),
        ("for x in learning(): out.append(x)", "before", "which can't be made again"),
        (
            "for x in data: out.append(learn(x) + learn(x) + learn(x))",
            "after",
            "more than one call" if KNOWS_COLUMNS else "no single call",
        ),
    ],
)
def test_it_refuses_what_would_repeat_a_step_or_train_on_other_data(kernel, code, where, why):
    cell, _ = broken(kernel, code, where)
    assert cell.ename == "UsageError" and why in cell.traceback, cell.stdout + cell.traceback
