"""Training runs of many kinds, for ranks to import. Each is deterministic, step by step."""

import contextlib
import hashlib

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP


def mlp(device):
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(4))).to(device)


def in_forward(module, inputs):
    Run.running.at("forward")
    if inputs[0].requires_grad:
        inputs[0].register_hook(lambda _: Run.running.at("backward"))


class Run:
    """`self.at(place)` is where a test may inject something."""

    replicated = True

    def __init__(self, device):
        self.device, self.step, self.at = device, 0, lambda place: None
        net = mlp(device)
        net[2].register_forward_pre_hook(in_forward)
        self.model = self.wrap(net)
        self.optimizers = self.make_optimizers()
        self.schedulers = [
            torch.optim.lr_scheduler.ExponentialLR(o, 0.999) for o in self.optimizers
        ]

    def wrap(self, net):
        return DDP(net, bucket_cap_mb=1e-4)

    def make_optimizers(self):
        return [torch.optim.AdamW(self.model.parameters(), lr=1e-2)]

    def batch(self, part=0):
        seed = (self.step * 100 + dist.get_rank()) * 10 + part
        return torch.randn(4, 8, generator=torch.Generator().manual_seed(seed), device="cpu").to(
            self.device
        )

    def loss(self, part=0):
        return (self.model(self.batch(part)) - 0.5).square().mean()

    def backward(self):
        self.loss().backward()

    def update(self):
        self.model.zero_grad()
        self.backward()
        self.at("before step")
        self.optimizers[0].step()

    def train(self, until=float("inf")):
        Run.running = self
        while self.step < until:
            self.at("start")
            self.update()
            self.at("after step")
            for scheduler in self.schedulers:
                scheduler.step()
            self.step += 1

    def weights(self):
        """A digest of the parameters and of the optimizers' state."""
        tensors = list(self.model.parameters())
        for optimizer in self.optimizers:
            by_parameter = getattr(optimizer, "optim", optimizer).state
            states = [by_parameter.get(p, {}) for p in optimizer.param_groups[0]["params"]]
            tensors += [
                v for state in states for _, v in sorted(state.items()) if torch.is_tensor(v)
            ]
        parts = (
            getattr(t, "to_local", t.detach)().detach().cpu().numpy().tobytes() for t in tensors
        )
        return hashlib.md5(b"".join(parts)).hexdigest()

    def state(self):
        rates = [(s.last_epoch, s.optimizer.param_groups[0]["lr"]) for s in self.schedulers]
        return self.weights(), rates


class Fsdp2(Run):
    replicated = False

    def wrap(self, net):
        from torch.distributed.fsdp import fully_shard

        mesh = dist.device_mesh.init_device_mesh(self.device.type, (dist.get_world_size(),))
        for part in (*net, net):
            fully_shard(part, mesh=mesh)
        return net


class Fsdp1(Run):
    replicated = False
    options = {}  # noqa: RUF012

    def wrap(self, net):
        from torch.distributed.fsdp import FullyShardedDataParallel
        from torch.distributed.fsdp.wrap import ModuleWrapPolicy

        net.append(nn.LayerNorm(8).to(self.device))  # so that the root has parameters too
        policy = ModuleWrapPolicy([nn.Linear])
        return FullyShardedDataParallel(
            net, auto_wrap_policy=policy, device_id=self.device, **self.options
        )


class Fsdp1OriginalParameters(Fsdp1):
    options = {"use_orig_params": True}  # noqa: RUF012


class HandWritten(Run):
    def wrap(self, net):
        return net

    def backward(self):
        super().backward()
        for parameter in self.model.parameters():
            dist.all_reduce(parameter.grad)


class Zero(Run):
    replicated = False

    def make_optimizers(self):
        from torch.distributed.optim import ZeroRedundancyOptimizer

        return [ZeroRedundancyOptimizer(self.model.parameters(), torch.optim.Adam, lr=1e-2)]


class TwoOptimizers(Run):
    """As in a GAN, each has a forward and a backward of its own."""

    def make_optimizers(self):
        parameters = list(self.model.parameters())
        return [
            torch.optim.Adam(parameters[:4], lr=1e-2),
            torch.optim.SGD(parameters[4:], 0.1, 0.5),
        ]

    def update(self):
        for part, optimizer in enumerate(self.optimizers):
            self.model.zero_grad()
            self.loss(part).backward()
            self.at("before step")
            optimizer.step()


class Accumulating(Run):
    def backward(self):
        for part in range(3):
            with self.model.no_sync() if part < 2 else contextlib.nullcontext():
                self.loss(part).backward()


class Scaled(Run):
    def __init__(self, device):
        super().__init__(device)
        self.scaler = torch.amp.GradScaler(device.type, growth_interval=2)

    def update(self):
        self.model.zero_grad()
        overflow = float("inf") if self.step % 5 == 4 else 1.0
        self.scaler.scale(self.loss() * overflow).backward()
        self.scaler.unscale_(self.optimizers[0])
        self.at("before step")
        self.scaler.step(self.optimizers[0])
        self.scaler.update()

    def state(self):
        return super().state(), self.scaler.state_dict()


class Lbfgs(Run):
    def make_optimizers(self):
        return [
            torch.optim.LBFGS(self.model.parameters(), 0.01, 2, history_size=3, tolerance_change=0)
        ]

    def update(self):
        def closure():
            self.model.zero_grad()
            (loss := self.loss()).backward()
            return loss

        self.optimizers[0].step(closure)


class Compiled(Run):
    def __init__(self, device):
        super().__init__(device)
        self.compiled_step = torch.compile(lambda: self.optimizers[0].step(), backend="eager")

    def make_optimizers(self):
        return [torch.optim.Adam(self.model.parameters(), lr=torch.tensor(1e-2))]

    def update(self):
        self.model.zero_grad()
        self.backward()
        self.at("before step")
        self.compiled_step()

    def state(self):
        return self.weights(), self.schedulers[0].last_epoch


class GPipe(Run):
    replicated = False
    schedule_class = "ScheduleGPipe"

    def wrap(self, net):
        from torch.distributed import pipelining

        rank, size = dist.get_rank(), dist.get_world_size()
        own = net[rank * 4 // size : (rank + 1) * 4 // size]
        own[0].register_forward_pre_hook(in_forward)
        stage = pipelining.PipelineStage(own, rank, size, self.device)
        self.schedule = getattr(pipelining, self.schedule_class)(stage, 4, nn.functional.mse_loss)
        return own

    def backward(self):
        inputs = [self.batch()] if dist.get_rank() == 0 else []
        last = dist.get_rank() == dist.get_world_size() - 1
        self.schedule.step(*inputs, **({"target": self.batch(), "losses": []} if last else {}))


class OneForwardOneBackward(GPipe):
    schedule_class = "Schedule1F1B"


class Interleaved(GPipe):
    """Two stages on each rank of a pipeline of two. Further ranks make further pipelines."""

    def wrap(self, net):
        from torch.distributed import pipelining

        shape, names = (2, dist.get_world_size() // 2), ("pipeline", "data")
        self.mesh = dist.device_mesh.init_device_mesh(self.device.type, shape, mesh_dim_names=names)
        group, self.position = self.mesh.get_group("pipeline"), self.mesh.get_local_rank("pipeline")
        own = net[self.position :: 2]
        if self.position:
            own[1].register_forward_pre_hook(in_forward)
        stages = [
            pipelining.PipelineStage(self.stage(part), index, 4, self.device, group=group)
            for part, index in zip(own, range(self.position, 4, 2), strict=True)
        ]
        self.schedule = pipelining.ScheduleInterleaved1F1B(stages, 4, nn.functional.mse_loss)
        return own

    def stage(self, part):
        return part

    def backward(self):
        if self.position:
            self.schedule.step(target=self.batch(), losses=[])
        else:
            self.schedule.step(self.batch())


class InterleavedFsdp2(Interleaved):
    def stage(self, part):
        from torch.distributed.fsdp import fully_shard

        return fully_shard(part, mesh=self.mesh["data"])


class Twin:
    """An undisturbed run, and the state that it had after each step."""

    def __init__(self, kind, device):
        self.run = kind(device)
        self.history = [(self.run.weights(), self.run.state())]

    def after(self, step):
        while len(self.history) <= step:
            self.run.train(len(self.history))
            self.history.append((self.run.weights(), self.run.state()))
        return self.history[step]
