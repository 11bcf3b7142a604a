"""For ranks to import: makes gloo behave as NCCL does, with a thread for the GPU's stream.

Collectives and the optimizer's writes are queued, and the caller runs ahead. A collective that
can't finish holds up the stream until an abort. What was queued behind it then runs.
"""

import queue
import threading
import types

import torch
import torch.distributed as dist
from IPython import get_ipython

from ddpkernel.rank.compat import c10d, cuda

_queued, _aborts = queue.Queue(), []


def _run_queued():
    while True:
        _queued.get()()
        _queued.task_done()


class _Mark:
    def __init__(self):
        event = threading.Event()
        self.is_completed = event.is_set
        _queued.put(event.set)


def install():
    threading.Thread(target=_run_queued, name="ddpkernel-stream", daemon=True).start()
    cuda.StreamMark, cuda.holds = _Mark, lambda tensor: True
    cuda.capturing, cuda.on_default_stream = lambda: False, lambda: True
    done = types.SimpleNamespace(wait=lambda: None)
    backend = types.SimpleNamespace(abort=lambda: _aborts.append(1), allreduce=lambda _: done)
    c10d.nccl_backends_of = lambda group: [backend]
    get_ipython().kernel._recovery.groups.default.nccl = [backend]


def _all_reduce(parameter):
    reduced, aborts = threading.Event(), len(_aborts)
    future = dist.all_reduce(parameter.grad, async_op=True).get_future()
    future.then(lambda done: (done.value(), reduced.set()))

    def wait():
        while not reduced.wait(0.001) and len(_aborts) == aborts:
            pass

    _queued.put(wait)


class _QueuedSgd(torch.optim.SGD):
    def step(self):
        [parameter] = self.param_groups[0]["params"]
        _queued.put(lambda gradient=parameter.grad: parameter.data.sub_(gradient))


class Run:
    def __init__(self):
        self.step, self._weight = 0, torch.nn.Parameter(torch.zeros(4))
        self._weight.register_post_accumulate_grad_hook(_all_reduce)
        self._optimizer = _QueuedSgd([self._weight])

    def train(self, until, before=lambda: None):
        while self.step < until:
            before()
            self._optimizer.zero_grad()
            (self._weight * (self.step + 100 * dist.get_rank())).sum().backward()
            self._optimizer.step()
            self.step += 1

    def weights(self):
        _queued.join()
        return self._weight.tolist()
