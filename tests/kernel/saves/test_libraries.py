"""The objects of training libraries, resumed and judged against an undisturbed run."""

ACCELERATE = """
from accelerate import Accelerator
torch.set_default_device('cpu'); torch.manual_seed(0); accelerator, net = Accelerator(), nn.Linear(1, 1)
opt = torch.optim.SGD(net.parameters(), 0.1)
model, opt, loader, sched = accelerator.prepare(
    net, opt, torch.utils.data.DataLoader(torch.arange(16.)[:, None], 2, shuffle=True),
    torch.optim.lr_scheduler.LambdaLR(opt, lambda step: 1 - step / 20),
)
def epoch():
    seen = []
    for x in loader:
        opt.zero_grad(); accelerator.backward(model(x / 16).square().mean()); opt.step(); sched.step()
        seen += accelerator.gather(x).flatten().tolist()
    assert sorted(seen) == list(range(16))
    print(seen, net.weight.item(), sched.get_last_lr())
"""
TRAINER = """
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments
torch.set_default_device('cpu'); torch.manual_seed(0)
model = GPT2LMHeadModel(GPT2Config(vocab_size=32, n_embd=16, n_layer=1, n_head=2))
rows = [{'input_ids': torch.full((8,), i), 'labels': torch.full((8,), i)} for i in range(16)]
options = dict(save_strategy='no', report_to=[], dataloader_pin_memory=False, disable_tqdm=True)
trainer = Trainer(model, TrainingArguments('out', 2, num_train_epochs=1, **options), None, rows)
"""
LIGHTNING = """
import lightning
torch.set_default_device('cpu'); torch.manual_seed(0)
class Line(lightning.LightningModule):
    def __init__(self): super().__init__(); self.layer = nn.Linear(1, 1)
    def training_step(self, x, _): return self.layer(x).square().mean()
    def configure_optimizers(self): return torch.optim.Adam(self.parameters())
model, loader = Line(), torch.utils.data.DataLoader(torch.arange(16.)[:, None], 2)
trainer = lightning.Trainer(accelerator=device.type, strategy='ddp', devices=world_size, max_epochs=1, logger=False, enable_checkpointing=False, enable_progress_bar=False)
"""


def same_after_a_resume(kernel, go_on):
    assert "Not saved" not in kernel.run("%ddp save one").stdout
    undisturbed = kernel.run(go_on).stdout.split("\n")[-2]
    assert "Not brought" not in kernel.run("%ddp resume one").stdout
    assert kernel.run(go_on).stdout.split("\n")[-2] == undisturbed


def test_accelerate(kernel):
    kernel.run(ACCELERATE + "epoch()")
    same_after_a_resume(kernel, "epoch()")
    kernel.run("%ddp resume one -n 1\nassert sched.get_last_lr() == [0.06] and len(loader) == 8")
    kernel.run("epoch(); assert abs(sched.get_last_lr()[0] - 0.02) < 1e-9")


def test_accelerate_with_mixed_precision(kernel):
    mixed = "Accelerator(cpu=device.type == 'cpu', mixed_precision='bf16')"
    kernel.run(ACCELERATE.replace("Accelerator()", mixed) + "epoch()")
    same_after_a_resume(kernel, "epoch()")


def test_transformers_trainer(kernel):
    kernel.run(
        TRAINER.replace("'out', 2", "'out', per_device_train_batch_size=2") + "trainer.train()"
    )
    go_on = "step = trainer.state.global_step; trainer.train(); print(step, model.lm_head.weight.sum().item())"
    same_after_a_resume(kernel, go_on)


def test_lightning(kernel):
    kernel.run(LIGHTNING + "trainer.fit(model, loader)")
    go_on = (
        "moment = trainer.optimizers[0].state[model.layer.bias]['exp_avg'].item(); trainer.fit_loop.max_epochs = 2\n"
        "trainer.fit(model, loader); print(moment, trainer.global_step, model.layer.bias.item())"
    )
    same_after_a_resume(kernel, go_on)
