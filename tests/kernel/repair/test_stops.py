"""Every rank ends at the same whole step, or the error says how they differ."""

import pytest
import stops
from harness import IMPORTS, NCCL, Kernel, until_exists
from stops import advice
from training import SETUP

LOOP = """
def run(model, optimizer, until, after=lambda: None):
    global step
    while step < until:
        optimizer.zero_grad(); loss = loss_of(model, step); loss.backward(); optimizer.step()
        after()
        step += 1
def adam(model): return torch.optim.Adam(model.parameters(), lr=0.01)
def assert_undisturbed(until):
    global step
    run(model, optimizer, until); step = 0; run(twin, adam(twin), until); assert_alike(model, twin)
optimizer, step = adam(model), 0
"""
SLOW_OPTIMIZER = """
class Slow(torch.optim.SGD):
    inside = staticmethod(lambda: None)
    @torch.no_grad()
    def step(self):
        for at, parameter in enumerate(self.param_groups[0]['params']):
            if at == 1: self.inside()
            parameter -= 0.1 * parameter.grad
optimizer = Slow(model.parameters()); run(model, optimizer, 2)
def assert_undisturbed(until):
    global step
    Slow.inside = staticmethod(lambda: None)
    run(model, optimizer, until); step = 0; run(twin, Slow(twin.parameters()), until); assert_alike(model, twin)
"""


@pytest.fixture
def kernel(two):
    two.run(SETUP + LOOP)
    return two


def stopped(kernel, code):
    """Interrupts the cell once it has said so."""
    cell = kernel.submit(code)
    kernel.until(lambda: "now" in cell.text or cell.idle)
    kernel.interrupt()
    return cell


def test_a_stop_at_the_next_forward_shows_none_of_torchs_frames(kernel):
    cell = stopped(kernel, "run(model, optimizer, 10**9, lambda: step == 3 and print('now'))")
    assert "All ranks stopped after step" in kernel.failed(cell, "KeyboardInterrupt").traceback
    assert "def _call_impl" not in cell.traceback


def marked(kind):
    on_colab = [pytest.mark.core] * (kind in ("Run", "Fsdp2", "Fsdp1", "Scaled"))
    on_nccl = [pytest.mark.nccl_core] * (kind in ("Run", "Fsdp2", "Zero", "Scaled", "GPipe"))
    return pytest.param(kind, marks=on_colab + on_nccl)


@pytest.mark.parametrize("kind", [*map(marked, stops.KINDS)])
def test_seeded_stops_and_failures_leave_an_undisturbed_run(two, kind):
    assert len(stops.disturb(two, kind, 2, 8)) == 4


@pytest.mark.extended
def test_an_interleaved_pipeline_of_sharded_stages_is_left_undisturbed(four):
    assert len(stops.disturb(four, "InterleavedFsdp2", 4, 8)) == 4


def held_inside_a_step(kernel, gate):
    kernel.run(
        f"{SLOW_OPTIMIZER}\ndef hold():\n    print('now')\n    {until_exists(gate)}\n"
        "if rank: Slow.inside = staticmethod(hold)"
    )
    cell = stopped(kernel, "run(model, optimizer, 99)")
    kernel.until(lambda: "optimizer step" in cell.text)
    return cell


def test_a_long_step_is_finished_and_the_wait_is_explained(kernel, tmp_path):
    cell = held_inside_a_step(kernel, tmp_path / "go")
    (tmp_path / "go").touch()
    kernel.failed(cell, "KeyboardInterrupt")
    assert "All ranks stopped after step 3 of `optimizer`." in cell.traceback
    kernel.run("assert step == 3; assert_undisturbed(5)")


def test_a_second_stop_does_not_wait_and_says_what_it_tore(kernel, tmp_path):
    cell = held_inside_a_step(kernel, tmp_path / "never")
    kernel.interrupt()
    kernel.failed(cell, "KeyboardInterrupt")
    assert "rank 0 stopped after step 3; rank 1 is torn, inside step 3" in cell.traceback
    assert "--from 0" in advice(cell)
    kernel.run(advice(cell) + "assert step == 3; assert_undisturbed(5)")


def test_an_error_inside_a_step_is_mended_from_a_whole_rank(kernel):
    kernel.run(SLOW_OPTIMIZER + "Slow.inside = staticmethod(lambda: 1 / rank)")
    cell = kernel.fail("run(model, optimizer, 99)", "ZeroDivisionError")
    assert "rank 0 is torn, inside step 3; rank 1 stopped after step 3" in cell.traceback
    kernel.run(advice(cell) + "assert step == 3; assert_undisturbed(5)")


def test_an_error_in_a_later_closure_of_lbfgs_is_said_to_tear_its_step(kernel):
    cell = kernel.fail(
        "optimizer, calls = torch.optim.LBFGS(model.parameters(), 0.01), []\n"
        "def closure():\n"
        "    optimizer.zero_grad(); calls.append(1); assert len(calls) + rank < 3\n"
        "    (loss := loss_of(model)).backward(); return loss\n"
        "optimizer.step(closure)",
        "AssertionError",
    )
    assert "ranks 0-1 are torn" in cell.traceback and not advice(cell)


def test_where_no_rank_is_whole_no_copy_is_advised(kernel):
    kernel.run(SLOW_OPTIMIZER + "Slow.inside = staticmethod(lambda: 1 / 0)")
    cell = kernel.fail("run(model, optimizer, 99)", "ZeroDivisionError")
    assert "ranks 0-1 are torn" in cell.traceback and "No rank is whole" in cell.traceback
    assert not advice(cell)


def test_a_hook_that_raises_after_a_step_has_torn_nothing(kernel):
    kernel.run("hook = optimizer.register_step_post_hook(lambda *_: 1 / 0)")
    cell = kernel.fail("run(model, optimizer, 99)", "ZeroDivisionError")
    assert "All ranks stopped after step 1 of `optimizer`." in cell.traceback
    assert "torn" not in cell.traceback and not advice(cell)


def test_every_rank_raises_after_only_some_have_stepped(kernel):
    cell = kernel.fail(
        "optimizer.zero_grad(); loss_of(model).backward()\nif rank: optimizer.step()\ndist.barrier(); 1 / 0",
        "ZeroDivisionError",
    )
    assert "rank 0 stopped after step 0; rank 1 stopped after step 1" in cell.traceback
    kernel.run(advice(cell) + "step = 1; assert_undisturbed(3)")


def test_a_counter_that_one_ranks_logging_left_behind_is_named(kernel):
    cell = kernel.fail(
        "bad = 7\nrun(model, optimizer, 9, lambda: rank or 1 / (bad - step))", "ZeroDivisionError"
    )
    assert (
        "Equal before this cell, now different: `step` (7 on rank 0, 8 on rank 1)."
        in cell.traceback
    )
    kernel.run("bad = -1\n%ddp continue\nassert step == 9; assert_undisturbed(10)")


def test_a_mode_that_one_ranks_evaluation_left_behind_is_named(kernel):
    kernel.run("def evaluate():\n    if not rank: model.eval(); 1 / (bad - step); model.train()")
    cell = kernel.fail("bad = 3\nrun(model, optimizer, 5, evaluate)", "ZeroDivisionError")
    assert "`model.training` (False on rank 0, True on rank 1)" in cell.traceback
    kernel.run("bad = -1\n%ddp continue\nassert model.training; assert_undisturbed(6)")


def test_values_that_differ_by_design_are_not_named(kernel):
    cell = kernel.fail(
        "seen = 0\ndef count(): global seen, mean; seen += rank + 1; mean = rank / 3; 1 / (5 - step)\n"
        "run(model, optimizer, 99, count)",
        "ZeroDivisionError",
    )
    assert "now different" not in cell.traceback


def test_slow_iterations_end_at_one_step_too(kernel):
    cell = stopped(
        kernel,
        "run(model, optimizer, 99, lambda: (step == 2 and rank and print('now'), time.sleep(0.3 * rank)))",
    )
    kernel.failed(cell, "KeyboardInterrupt")
    assert len(set(stops.claims(cell, 2).values())) == 1
    kernel.run(advice(cell) + "assert_undisturbed(6)")


def test_a_wrapper_that_no_handler_knows_is_said_not_to_be_reset(two):
    two.run(
        "class Own(nn.Linear):\n    def forward(self, x): dist.all_reduce(x); return super().forward(x)\nown = Own(2, 2)"
    )
    cell = two.fail("1 / rank; own(torch.ones(2))", "ZeroDivisionError")
    if NCCL:  # the forward ran to its end
        assert "On rank 1, all_reduce" in cell.traceback and "has no result" in cell.traceback
    else:
        assert "A step of `own` was cut" in cell.traceback and "it was not reset" in cell.traceback


@pytest.mark.parametrize("kind", stops.SCHEDULED)
def test_a_pipeline_that_fails_in_its_first_step_trains_on(two, kind):
    trial = stops.Trial(two, kind, 2)
    cell = two.fail("%rank 1 once_at('forward', 0, fail)\nrun.train()", "ValueError")
    trial.check_and_go_on(0, cell)


def test_a_compiled_step_compiles_and_a_stop_does_not_make_it_compile_again(kernel):
    kernel.run("""
graphs = []
def backend(graph, inputs): graphs.append(graph); return graph.forward
optimizer = torch.optim.Adam(model.parameters(), lr=torch.tensor(0.01))
compiled = torch.compile(lambda: optimizer.step(), backend=backend)
def iterate(): optimizer.zero_grad(); loss_of(model).backward(); compiled()
for _ in range(3): iterate()
made = len(graphs); assert any('lerp' in graph.code for graph in graphs)""")
    cell = kernel.failed(
        stopped(kernel, "iterate(); print('now')\nwhile True: iterate()"), "KeyboardInterrupt"
    )
    [count] = set(stops.claims(cell, 2).values())
    kernel.run(
        f"assert all(state['step'] == {count} for state in optimizer.state.values())\n"
        "iterate(); assert len(graphs) == made"
    )


def test_a_stop_never_leaves_gradients_switched_off(two):
    for _ in range(15):
        code = "dist.barrier(); print('now')\nwhile True:\n    with torch.no_grad(), torch.autocast('cpu'): pass"
        two.failed(stopped(two, code), "KeyboardInterrupt")
        two.run("assert torch.is_grad_enabled() and not torch.is_autocast_enabled('cpu')")


@pytest.mark.parametrize("wait", ["get('never')", "wait(['never'])"])
@pytest.mark.parametrize(
    "store",
    [
        "TCPStore(os.environ['MASTER_ADDR'], int(os.environ['MASTER_PORT']))",
        "FileStore('store', -1)",
    ],
)
def test_a_stop_frees_a_rank_that_waits_in_a_store(two, store, wait):
    cell = stopped(two, f"store = dist.{store}; dist.barrier(); print('now'); store.{wait}")
    assert two.failed(cell, "KeyboardInterrupt").traceback.endswith("Variables are kept.")
    two.run("store.set('key', 'value'); assert store.get('key') == b'value'")


def test_a_store_still_times_out(two):
    cell = two.fail(
        "import datetime; dist.HashStore().wait(['never'], datetime.timedelta(seconds=0.1))",
        "DistStoreError",
    )
    assert "timeout" in cell.traceback.lower()


@pytest.mark.parametrize("target", ["script.py", "-i script.py", "-m script"])
@pytest.mark.parametrize(
    ("statement", "ename"),
    [
        ("1 / dist.get_rank(); dist.barrier()", "ZeroDivisionError"),
        ("raise SystemExit(3)", "SystemExit"),
        ("dist.barrier(); print('now'); time.sleep(600)", "KeyboardInterrupt"),
    ],
)
def test_a_script_fails_its_cell_with_its_own_error(two, target, statement, ename):
    two.run(f"%%writefile script.py\nimport time, torch.distributed as dist\n{statement}")
    code = f"sys.dont_write_bytecode = True\n%run {target}\nwent_on = True"
    two.failed(stopped(two, code) if "now" in statement else two.submit(code), ename)
    two.run("assert 'went_on' not in dir()")


def test_a_script_that_exits_with_0_passes(two):
    two.run("%%writefile script.py\nraise SystemExit(0)")
    assert two.run("%run script.py\nprint('on')").text == "on\n"


LIBRARIES = {
    "accelerate": """
from accelerate import Accelerator
def build(until):
    accelerator, net = Accelerator(), mlp()
    model, optimizer = accelerator.prepare(net, torch.optim.AdamW(net.parameters()))
    def train():
        for step in range(until):
            optimizer.zero_grad(); accelerator.backward(loss_of(model, step)); optimizer.step(); say(step)
    return model, train""",
    "Trainer": """
import transformers
class Net(nn.Linear):
    def forward(self, x): return {'loss': super().forward(x).square().mean()}
class Saying(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_): say(state.global_step)
def build(until):
    torch.manual_seed(0); net, data = Net(4, 4), [{'x': torch.randn(4)} for _ in range(64)]
    arguments = transformers.TrainingArguments(
        'out', max_steps=until, lr_scheduler_type='constant', save_strategy='no', report_to=[], disable_tqdm=True, use_cpu=device.type == 'cpu')
    return net, transformers.Trainer(net, arguments, train_dataset=data, callbacks=[Saying()]).train""",
    "Lightning": """
import lightning
class Net(lightning.LightningModule):
    def __init__(self): super().__init__(); self.net = mlp()
    def training_step(self, batch): say(self.global_step); return loss_of(self.net, self.global_step)
    def configure_optimizers(self): return torch.optim.AdamW(self.parameters())
def build(until):
    net, trainer = Net(), lightning.Trainer(
        accelerator=device.type, devices=2, strategy='ddp', max_steps=until, barebones=True)
    return net, lambda: trainer.fit(net, torch.utils.data.DataLoader(range(64)))""",
}


@pytest.mark.extended
@pytest.mark.parametrize("library", LIBRARIES)
def test_a_librarys_own_loop_ends_at_a_whole_step(library):
    with Kernel(2) as kernel:
        kernel.run(
            f"{IMPORTS}{SETUP}{LIBRARIES[library]}\ndef say(step): step == 5 and print('stop now')\n"
            "torch.set_default_device('cpu')\n"
            "def loss_of(model, shift): return model(torch.full((4,), rank + 1.0 + shift, device=device)).square().sum()"
        )
        for _ in range(3):
            cell = kernel.submit("model, train = build(10**6); train()")
            kernel.until(lambda cell=cell: "stop now" in cell.text or cell.idle)
            kernel.interrupt()
            kernel.failed(cell, "KeyboardInterrupt")
            [count] = set(stops.claims(cell, 2).values())
            kernel.run(
                f"twin, train = build({count}); train()\n"
                "assert all(map(torch.equal, model.parameters(), twin.parameters()))"
            )
