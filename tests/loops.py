"""Training loops as people write them. Each has dropout, BatchNorm and augmentation, and 12 steps."""

from textwrap import dedent, indent
from typing import NamedTuple

SETUP = """
import contextlib, csv, hashlib, itertools, random, sys, warnings
import numpy as np, torch, torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset
from tqdm import tqdm
warnings.simplefilter('ignore')
rank, world_size = dist.get_rank(), dist.get_world_size()
device = torch.device('cuda', torch.cuda.current_device()) if torch.cuda.is_available() else torch.device('cpu')
if torch.get_default_device().type != 'cpu': torch.set_default_device(None)
torch.manual_seed(rank); random.seed(rank); np.random.seed(rank)

class Noisy(Dataset):
    def __len__(self):
        return 8 * world_size
    def __getitem__(self, i):
        return torch.full((4,), i / 8) + torch.randn(4) * random.random()

class Stream(IterableDataset):
    def __iter__(self):
        for i in torch.randperm(8).tolist():
            yield torch.full((4,), i / 8) + torch.randn(4)

def make_net():
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 1)).to(device)

def make_loader(**options):
    return DataLoader(Noisy(), 2, sampler=DistributedSampler(Noisy()), **options)

def digest(*values):
    def plain(v):
        if hasattr(v, 'state_dict'): return plain(getattr(v, 'optim', v).state_dict())
        if torch.is_tensor(v): return getattr(v, 'to_local', v.detach)().tolist()
        if isinstance(v, dict): return {k: plain(x) for k, x in v.items()}
        return [plain(x) for x in v] if isinstance(v, (list, tuple)) else v
    return [hashlib.md5(repr(plain(v)).encode()).hexdigest()[:8] for v in values]
"""
MODELS = {
    "DDP": "model = DDP(make_net()); opt = torch.optim.AdamW(model.parameters(), 0.01)",
    "FSDP2": """
from torch.distributed.fsdp import fully_shard
mesh = dist.device_mesh.init_device_mesh(device.type, (world_size,))
model = make_net()
for part in (model[0], model): fully_shard(part, mesh=mesh)
opt = torch.optim.AdamW(model.parameters(), 0.01)""",
    "ZeRO": """
from torch.distributed.optim import ZeroRedundancyOptimizer
model = DDP(make_net()); opt = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01)""",
    "compiled": """
model = torch.compile(DDP(make_net()), backend='eager'); opt = torch.optim.AdamW(model.parameters(), 0.01)""",
}
BUILD = """{model}
sched = torch.optim.lr_scheduler.CosineAnnealingLR(opt, 12)
loader, history, step = make_loader(), [], 0
"""
STEP = """\
opt.zero_grad()
loss = model(x.to(device)).square().mean()
loss.backward()
opt.step()
sched.step()
history.append(loss.item())
"""
EPOCHS = f"""\
for epoch in range(3):
    loader.sampler.set_epoch(epoch)
    model.train()
    total = 0.0
    for i, x in enumerate(loader):
{indent(STEP, " " * 8)}\
        total += loss.item() * i
    model.eval()
    score = torch.zeros(1, device=device)
    with torch.no_grad():
        for x in loader:
            score += model(x.to(device)).sum()
    dist.all_reduce(score)
    history.append((total, score.item()))
"""
MAIN = f"""\
def main(rate=0.01):
{indent(BUILD, "    ")}\
    opt.param_groups[0]['lr'] = rate
{indent(EPOCHS, "    ")}\
    return digest(model, opt, history)
"""
STATE = "model, opt, sched, history"


class Loop(NamedTuple):
    train: str
    setup: str = ""
    state: str = STATE
    files: tuple = ()  # each with its name and text
    is_exact: bool = True  # after an error at any line

    def cells(self, model="DDP"):
        build = MODELS[model].strip()
        setup = self.setup.replace("    {model}", indent(build, "    "))
        return [SETUP + BUILD.format(model=build), *filter(None, [setup])]


def loop(train, setup="", **options):
    def expand(text):
        lines = dedent(text).strip("\n").split("\n")
        return "".join(
            indent(STEP, line.partition("STEP")[0]) if line.strip() == "STEP" else line + "\n"
            for line in lines
        )

    return Loop(expand(train), setup and expand(setup), **options)


LOOPS = {
    "epochs": Loop(EPOCHS + "history.append('done')"),
    "workers": Loop(EPOCHS, "loader = make_loader(num_workers=1)"),
    "one line": loop(
        "for x in itertools.chain(loader, loader, loader): update(x); log(); step += 1",
        """
        def update(x):
            opt.zero_grad(); model(x.to(device)).square().mean().backward(); opt.step()
        def log():
            history.append(random.random())
            sched.step()
            history.append(sched.get_last_lr())
        """,
        state=STATE + ", step",
    ),
    "while": loop(
        """
        while step < 12:
            history.append(train_step())
            if step % 5 == 0:
                history.append(evaluate())
        """,
        """
        def train_step():
            global step
            x = torch.randn(4, 4) + np.random.rand()
            STEP
            step += 1
            return loss.item()
        def evaluate():
            model.eval()
            with torch.no_grad():
                score = model(torch.randn(4, 4).to(device)).sum()
            model.train()
            dist.all_reduce(score)
            return score.item()
        """,
    ),
    "one call": loop(
        """
        for epoch in range(3):
            for x in loader:
                step(x)
        """,
        """
        def step(x):
            STEP
        """,
    ),
    "range from a counter": loop("""
        for step in tqdm(range(step, 12)):
            x = torch.randn(4, 4)
            STEP
        """),
    "accumulation": loop("""
        for epoch in range(9):
            for x in tqdm(loader):
                step += 1
                syncs = step % 3 == 0 or not hasattr(model, 'no_sync')
                with contextlib.nullcontext() if syncs else model.no_sync():
                    x /= 2 if epoch == 1 else 1
                    loss = model(x.to(device)).square().mean()
                    loss.backward()
                if step % 3 == 0:
                    opt.step()
                    opt.zero_grad()
                    sched.step()
                history.append(loss.item())
        """),
    "zip and cycle": loop("""
        bar = tqdm(zip(range(12), itertools.cycle(loader)))
        for step, x in bar:
            STEP
            bar.set_description(f'{step}')
        """),
    "stream": loop("""
        for epoch in range(3):
            for x in DataLoader(Stream(), 2):
                STEP
        """),
    "next": loop(
        """
        for step in range(12):
            try:
                x = next(it)
            except StopIteration:
                it = iter(loader)
                x = next(it)
            STEP
        """,
        """
        loader = DataLoader(Noisy(), world_size * 2, shuffle=True, generator=torch.Generator().manual_seed(rank))
        it = iter(loader)
        """,
    ),
    "generator": loop(
        """
        while True:
            x = next(batches)
            STEP
            if len(history) == 12:
                break
        """,
        """
        def forever(loader):
            while True:
                for batch in loader:
                    yield batch
        batches = forever(DataLoader(Noisy(), world_size * 2, shuffle=True))
        """,
    ),
    "log file": loop(
        """
        with open(f'log{rank}.csv', 'w') as file:
            writer = csv.writer(file)
            try:
                for step in range(12):
                    x = torch.randn(4, 4)
                    STEP
                    writer.writerow([step, loss.item()])
            finally:
                was_closed = True
        """,
        state=STATE + ", sorted(set(open(f'log{rank}.csv')))",
    ),
    "scaler and average": loop(
        """
        for epoch in range(3):
            for batch in loader:
                scaler.scale(model(batch.to(device)).square().mean()).backward()
                scaler.unscale_(opt)
                scaler.step(opt)
                scaler.update()
                opt.zero_grad(set_to_none=False)
                meter.add(scaler.get_scale())
                follow()
                total = torch.tensor(float(meter.count), device=device)
                dist.all_reduce(total)
                history.append(total.item())
        """,
        """
        scaler = torch.amp.GradScaler(device.type, growth_interval=2)
        class Meter:
            count = 0
            def __init__(self): self.values = {}
            def add(self, value): self.values[len(self.values)] = value; Meter.count += 1
        meter, average = Meter(), torch.zeros(1, device=device)
        def follow():
            last = list(model.parameters())[-1].detach()
            average.data.lerp_(getattr(last, 'to_local', last.detach)().sum(), 0.1)
        """,
        state=STATE + ", scaler, meter.values, average",
    ),
    "momentum": loop(
        """
        for epoch in range(3):
            for i, x in enumerate(loader):
                for slow, fast in zip(average.parameters(), net.parameters()):
                    slow.data = slow.data * 0.9 + getattr(fast, 'to_local', fast.detach)().sum().item()
                count(rows[20 + i])
                STEP
        model.eval()
        for x in loader:
            history.append(model(x.to(device)).sum().item())
        """,
        """
        net, average, rows = model, make_net(), [{'n': 0} for _ in range(30)]
        def count(row, log=[]):
            count.calls += 1; row['n'] += 1; log.append(count.calls)
        count.calls = 0
        """,
        state=STATE + ", average, rows, count.__defaults__",
    ),
    "functions": loop(
        "history.append(Trainer(loader).fit(3))",
        """
        class Base:
            def report(self):
                return self.seen
        class Trainer(Base):
            def __init__(self, loader):
                self.__loader, self.seen = loader, 0
            def report(self):
                return super().report()
            def one_epoch(self, log):
                for x in self.__loader:
                    self.seen += len(x)
                    STEP
                    log(loss.item())
                return self.seen
            def fit(self, epochs):
                best: float = 9.0
                def log(value):
                    nonlocal best
                    best = min(best, value)
                seen = [0]
                for epoch in range(epochs):
                    seen.append(self.one_epoch(log) + best)
                return seen, best, self.report(), super().report()
        """,
    ),
    "main": Loop("result = main()", MAIN, "result"),
    "sweep": Loop(
        "result = {}\nfor rate in (0.1, 0.01):\n    result[rate] = main(rate)", MAIN, "result"
    ),
    "comprehension": Loop("result = {rate: main(rate) for rate in (0.1, 0.01)}", MAIN, "result"),
    "timed": Loop(f"%%time\n{EPOCHS}history.append('done')"),
    "captured": Loop(f"%%capture\n{EPOCHS}history.append('done')"),
    "module": Loop(
        "result = training.main()",
        "import training",
        "result",
        files=(("training.py", SETUP + MAIN),),
    ),
    "script": Loop(
        "%run script.py",
        state="result",
        files=(("script.py", f"{SETUP}{MAIN}if __name__ == '__main__':\n    result = main()"),),
    ),
    "flat script": Loop("%run flat.py", files=(("flat.py", SETUP + BUILD + EPOCHS),)),
    "accelerate": loop(
        "notebook_launcher(main, num_processes=world_size)",
        """
        from accelerate import Accelerator, notebook_launcher
        def main():
            global result
            accelerator = Accelerator(cpu=device.type == 'cpu', gradient_accumulation_steps=3)
            model = make_net()
            opt = torch.optim.AdamW(model.parameters(), 0.01)
            loader = DataLoader(Noisy(), 2, shuffle=True)
            model, opt, loader = accelerator.prepare(model, opt, loader)
            history = []
            for epoch in range(6):
                for x in loader:
                    with accelerator.accumulate(model):
                        loss = model(x).square().mean()
                        accelerator.backward(loss)
                        opt.step()
                        opt.zero_grad()
                history.append(accelerator.gather(loss.detach()).tolist())
            result = digest(model, opt, history)
        """,
        state="result",
    ),
    "GAN": loop(
        """
        for epoch in range(3):
            for x in loader:
                fake = maker(torch.randn(2, 4).to(device))
                opt.zero_grad()
                loss = model(torch.cat([x.to(device), fake.detach()])).square().mean()
                loss.backward()
                opt.step()
                other.zero_grad()
                model(fake).mean().backward()
                other.step()
                history.append(loss.item())
        """,
        "maker = DDP(nn.Linear(4, 4).to(device)); other = torch.optim.Adam(maker.parameters())",
        state=STATE + ", maker, other",
        is_exact=False,  # the second backward needs a forward from before the first step
    ),
}

LOOPS["Trainer"] = loop(
    "result = trainer.train().training_loss",
    """
    import transformers
    transformers.logging.set_verbosity_error()
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = make_net()
        def forward(self, x):
            return {'loss': self.net(x).square().mean()}
    arguments = transformers.TrainingArguments(
        'out', per_device_train_batch_size=2, gradient_accumulation_steps=2, num_train_epochs=6, warmup_steps=3,
        logging_steps=5, eval_strategy='epoch', save_strategy='no', report_to=[], use_cpu=device.type == 'cpu',
        ddp_backend=dist.get_backend(), disable_tqdm=True, remove_unused_columns=False, dataloader_pin_memory=False,
    )
    model = Net()
    trainer = transformers.Trainer(model, arguments, lambda rows: {'x': torch.stack(rows)}, Noisy(), Noisy())
    trainer.remove_callback(transformers.PrinterCallback)
    """,
    state="model, trainer.optimizer, result, [(one['step'], one.get('loss')) for one in trainer.state.log_history]",
)
LOOPS["Lightning"] = loop(
    "trainer.fit(model, DataLoader(Noisy(), 2, shuffle=True), DataLoader(Noisy(), 4))",
    """
    import lightning, logging
    logging.getLogger('lightning.pytorch').setLevel(logging.ERROR)
    class Net(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = make_net()
        def training_step(self, x):
            loss = self.net(x).square().mean()
            self.log('loss', loss, on_epoch=True)
            history.append(loss.item())
            return loss
        def validation_step(self, x):
            self.log('score', self.net(x).sum(), sync_dist=True)
        def on_train_epoch_end(self):
            history.append({name: one.item() for name, one in self.trainer.callback_metrics.items()})
        def configure_optimizers(self):
            opt = torch.optim.AdamW(self.parameters(), 0.01)
            return [opt], [torch.optim.lr_scheduler.StepLR(opt, 1, 0.5)]
    model = Net()
    trainer = lightning.Trainer(
        accelerator=device.type, devices=world_size, strategy='ddp', max_epochs=6, accumulate_grad_batches=2,
        logger=False, enable_checkpointing=False, enable_model_summary=False, enable_progress_bar=False,
    )
    torch.manual_seed(rank); random.seed(rank)  # its first import draws from them
    """,
    state="model, trainer.optimizers, trainer.global_step, history",
)
