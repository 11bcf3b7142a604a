"""How soon a subshell answers while a cell runs."""

import time

from harness import IMPORTS, Kernel

BUILD = """
import matplotlib.pyplot as plt
model = DDP(nn.Sequential(*(nn.Linear(512, 512) for _ in range(4))))
opt, losses = torch.optim.SGD(model.parameters(), lr=1e-3), []
def step():
    opt.zero_grad(); loss = model(torch.randn(32, 512)).square().mean(); loss.backward(); opt.step()
    losses.append(loss.item())
plt.plot([1]); step()
"""
CELLS = {
    "training": "step(); print('go')\nwhile True: step()",
    "rank 1 blocked": "step(); print('go')\nif rank: time.sleep(600)\nstep()",
}
LOOKS = (
    "losses[-1]",
    "opt.param_groups[0]['lr'] = 1e-4",
    "%%rank 0\nplt.plot(losses);",
    "%ddp status",
    "%ddp stacks",
)


def subshell():
    with Kernel(2) as kernel:
        kernel.run(IMPORTS + BUILD)
        name = kernel.control("create_subshell_request", {})["subshell_id"]

        def seconds(code):
            began = time.perf_counter()
            asked = kernel.finish(kernel.send("execute_request", {"code": code}, name))
            assert asked.reply["status"] == "ok", asked.traceback
            return time.perf_counter() - began

        for state, code in CELLS.items():
            cell = kernel.submit(code)
            kernel.until(lambda cell=cell: "go" in cell.text)
            for look in LOOKS:
                times = sorted(seconds(look) for _ in range(11))
                print(f"{state}, {look!r}: median {times[5]:.3f} s, slowest {times[-1]:.3f} s")
            kernel.interrupt()
            kernel.finish(cell)


BENCHMARKS = (subshell,)
