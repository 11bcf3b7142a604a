"""Every name that a rank replaces in torch, IPython, debugpy or the standard library.

Nothing else may assign to another package's attributes, and a test holds us to that. Spawned
workers import this module, so it must stay free of torch.
"""

import contextlib
import functools
import importlib
import sys
from collections.abc import Callable, Iterator
from importlib.machinery import SourceFileLoader
from typing import Any, NamedTuple


class Patch(NamedTuple):
    target: str  # module:attribute
    reason: str
    lost: str  # what users lack where the target doesn't exist
    required: bool = False  # no rank starts without it


def _each(targets: str, reason: str, lost: str, required: bool = False) -> list[Patch]:
    """Targets that share all but their last name, as in `module:Class.one two`."""
    first, *others = targets.split()
    stem = first[: max(first.rfind("."), first.rfind(":")) + 1]
    return [Patch(t, reason, lost, required) for t in (first, *(stem + name for name in others))]


# Each name under which the built-in `open` is called.
OPENS = (
    "builtins:open",
    "io:open",
    "IPython.core.interactiveshell:io_open",
    "tarfile:bltn_open",
    "bz2:_builtin_open",
)
_OVERWRITES = "`%ddp resume` may overwrite a file"

_ROWS = [
    # Process groups
    *_each(
        "torch.distributed.distributed_c10d:_new_process_group_helper",
        "Every new group passes through it, and gets a store and a timeout of the kernel's.",
        "process groups can't be followed",
        required=True,
    ),
    *_each(
        "torch.distributed.distributed_c10d:init_process_group destroy_process_group",
        "Code written for torchrun calls them in a rank that has its group already.",
        "a cell can't set up its own group",
        required=True,
    ),
    *_each(
        "torch.distributed:ProcessGroup._get_backend _start_coalescing _end_coalescing",
        "They reach a backend without the dispatcher, and must reach a repaired group's new one.",
        "a repaired group would use its old connections",
        required=True,
    ),
    *_each(
        "torch.distributed:ProcessGroup.abort shutdown set_timeout _get_sequence_number_for_group",
        "Likewise. A torch that lacks one has nothing to redirect.",
        "",
    ),
    *_each(
        "torch.distributed:ProcessGroup.bound_device_id",
        "Torch splits new groups off a bound one, which non-members would have to join.",
        "",
    ),
    *_each(
        "torch.distributed.rendezvous:_torchelastic_use_agent_store",
        "torchrun says this in a variable, which would hang children that have their own port.",
        "env:// rendezvous can't use the store at MASTER_PORT",
    ),
    *_each(
        "torch.distributed:Store.get multi_get wait",
        "They wait in C++, where no interrupt reaches.",
        "a rank that waits in a store can't be interrupted",
    ),
    # Collectives
    *_each(
        "torch.distributed:Work.wait",
        "Tells the op log which operation a rank is blocked on.",
        "deadlocks can't be found",
        required=True,
    ),
    *_each(
        "torch._C._distributed_c10d:Backend.allreduce allreduce_coalesced broadcast reduce "
        "allgather _allgather_base allgather_coalesced gather scatter reduce_scatter "
        "_reduce_scatter_base alltoall alltoall_base barrier send recv recv_anysource",
        "A direct call is not recorded, so its group's counts no longer prove anything.",
        "a direct call of it on only some ranks may be taken for a deadlock",
    ),
    *_each(
        "torch.distributed:Work.is_completed",
        "A rank that polls an operation needs it.",
        "a deadlock in a polling loop gets no verdict",
    ),
    *_each(
        "torch.distributed:Work.get_future",
        "Ties a future to its operation, since other futures prove nothing about collectives.",
        "a deadlock on a future gets no verdict",
    ),
    *_each(
        "torch._C:Future.wait then",
        "Follows those futures.",
        "a deadlock on a future gets no verdict",
    ),
    *_each(
        "torch._C:_collect_all",
        "Follows those futures into collect_all and wait_all.",
        "a deadlock in torch.futures.wait_all gets no verdict",
    ),
    # Training
    *_each(
        "torch.nn.parallel:DistributedDataParallel._ddp_init_helper",
        "Finds each DDP model as it is made or unpickled.",
        "DDP models are not reset after a failure",
    ),
    *_each(
        "torch.distributed:_compute_bucket_assignment_by_size",
        "While a saved DDP model is rebuilt, it gives the buckets that the model had.",
        "the first step after a resume may sum its gradients in another order",
    ),
    *_each(
        "torch.distributed:Reducer.prepare_for_backward",
        "A reducer has no getter for whether it awaits a backward.",
        "a DDP forward that only some ranks ran is not undone",
    ),
    *_each(
        "torch.optim:Optimizer.profile_hook_step",
        "It wraps every optimizer's step, which is how steps are counted and finished.",
        "an interrupt can tear an optimizer step",
    ),
    *_each(
        "torch.autograd:backward",
        "The scalar that it is called on is the loss.",
        "the panel and `%ddp runs` show no loss",
    ),
    *_each(
        "datasets.arrow_dataset:Dataset.train_test_split",
        "Sees whether ranks cut one dataset differently.",
        "",
    ),
    *_each("sklearn.model_selection:train_test_split", "Likewise.", ""),
    *_each(
        "torch.utils.tensorboard.writer:SummaryWriter.add_scalar",
        "Sees whether ranks log one curve to one folder.",
        "",
    ),
    *_each(
        "torch.amp:GradScaler.step",
        "A step that the scaler skips is a step too.",
        "an interrupt can leave a GradScaler uneven",
    ),
    *_each(
        "torch.cuda:CUDAGraph.capture_begin replay",
        "A replay issues the collectives and takes the steps that were captured, with no call.",
        "a failure may hang beside a CUDA graph that holds a collective",
    ),
    # Running cells
    *_each(
        "ipyparallel.engine.app:Kernel",
        "An engine has no setting for its kernel's class.",
        "ranks can't be started",
        required=True,
    ),
    *_each(
        "jupyter_client.session:utcnow",
        "Version 7's is deprecated, so a cell that makes warnings errors would stop every reply.",
        "",
    ),
    *_each(
        "ipykernel.zmqshell:system",
        "Runs a shell command inside a block once for each host.",
        "such a command runs on every rank",
    ),
    *_each(
        "IPython.core.magics.execution:Timer.timeit",
        "Makes ranks agree on the number of loops.",
        "%timeit of a collective may deadlock",
    ),
    *_each(
        "inspect:getfile",
        "Finds the cell that defined a class, as TorchScript needs.",
        "inspect.getsource fails on classes from cells",
    ),
    *_each(
        "multiprocessing.popen_spawn_posix:Popen._launch",
        "From the first spawn on, definitions from cells are pickled by value.",
        "spawned workers can't use definitions from cells",
    ),
    *_each(
        "multiprocessing.popen_forkserver:Popen._launch",
        "Likewise.",
        "forkserver workers can't use definitions from cells",
    ),
    *_each(
        "multiprocessing.reduction:ForkingPickler",
        "Gains a reducer_override, which does that pickling.",
        "spawned workers can't use definitions from cells",
    ),
    *_each("os:_exit", "Records the stack first.", "RankDied shows no stack after os._exit"),
    # Launchers, each once its module is imported
    *(
        Patch(target, "Runs the function on the ranks, in place of new processes.", "")
        for target in (
            "torch.multiprocessing:start_processes",
            "torch.multiprocessing.spawn:start_processes",
            "torch.distributed.launcher.api:launch_agent",
            "accelerate.launchers:notebook_launcher",
            *(
                f"{package}.strategies.launchers.multiprocessing:_MultiProcessingLauncher.launch"
                for package in (
                    "lightning.pytorch",
                    "lightning.fabric",
                    "pytorch_lightning",
                    "lightning_fabric",
                )
            ),
        )
    ),
    # Mistakes that raise nothing
    *_each(
        "torch.nn.parallel:DistributedDataParallel.forward",
        "Samples each training batch. A hook on the model would be pickled and copied with it.",
        "equal batches and the start of a NaN go unseen",
    ),
    *_each(
        "torch.distributed.fsdp.fully_sharded_data_parallel:FullyShardedDataParallel.forward",
        "Likewise.",
        "",
    ),
    *_each(
        "torch.distributed.fsdp._fully_shard._fsdp_state:FSDPState._post_forward", "Likewise.", ""
    ),
    *_each(
        "torch.utils.data:DistributedSampler.__iter__",
        "Notes each pass's seed and epoch.",
        "a missing set_epoch goes unseen",
    ),
    *_each(
        "torch.utils.data.dataset:random_split",
        "Notes its result.",
        "a split that differs by rank goes unseen",
    ),
    # Loops
    *_each(
        "importlib.machinery:SourceFileLoader.get_code",
        "Marks the loops in the user's own modules.",
        "`%ddp continue` can't go on inside a module",
    ),
    *_each(
        "torch.utils.data._utils.signal_handling:_set_worker_pids",
        "It refuses the address of an iterator that was interrupted as it ended.",
        "after an interrupt, a DataLoader may fail to start its workers",
    ),
    *_each(
        "torch.utils.data.dataloader:_BaseDataLoaderIter.__next__",
        "While a loader is brought back to its place, passes over the batches that aren't needed.",
        "`%ddp continue` loads the epoch's earlier batches again",
    ),
    *(
        Patch(f"{package}.{target}", reason, "")
        for package in ("lightning.pytorch", "pytorch_lightning")
        for target, reason in (
            ("utilities.combined_loader:_ModeIterator.__iter__", "Follows its loaders' places."),
            ("trainer.trainer:Trainer._teardown", "Puts it off while the run can go on."),
            ("strategies.strategy:Strategy.connect", "Does it when the trainer is next used."),
        )
    ),
    # Files that an audit hook doesn't hear of: which are written, and that a replay changes none
    *_each("torch.serialization:_open_zipfile_writer", "It opens the file in C++.", _OVERWRITES),
    *_each("safetensors.torch:serialize_file", "It opens the file in Rust.", ""),
    # Only while a resume runs statements again
    *_each("builtins:open", "Diverts a write.", _OVERWRITES),
    *_each("io:open", "Likewise.", _OVERWRITES),
    *_each("IPython.core.interactiveshell:io_open", "Likewise, for `open` in a cell.", ""),
    *_each("tarfile:bltn_open", "Likewise, under the name that it imported.", ""),
    *_each("bz2:_builtin_open", "Likewise.", ""),
    *_each(
        "pathlib:_NormalAccessor.open unlink rmdir rename replace mkdir",
        "Python 3.10 binds these once, so they would miss the patches of `io` and `os`.",
        "",
    ),
    *_each("os:open remove unlink rmdir rename replace mkdir", "Likewise.", _OVERWRITES),
    *_each("torch.jit:RecursiveScriptModule.save", "It opens the file in C++.", ""),
    # Output
    *_each(
        "sys:stdout stderr",
        "Sends text as events, in order with all other output.",
        "nothing can be printed",
        required=True,
    ),
    *_each(
        "warnings:showwarning",
        "Sends a warning as a warning, so that equal ones merge.",
        "warnings show as plain text",
    ),
    *_each(
        "warnings:filterwarnings simplefilter resetwarnings",
        "A C++ warning must meet the filters that were in force when it was written.",
        "a C++ warning may meet later filters",
    ),
    *_each(
        "warnings:catch_warnings.__enter__ __exit__",
        "Likewise.",
        "a C++ warning may escape catch_warnings",
    ),
    *_each(
        "comm:create_comm",
        "Gives equal widgets one id on all ranks.",
        "a widget shows once for each rank",
    ),
    *_each(
        "ipykernel.comm:Comm.__init__",
        "Likewise, for ipywidgets 7 and for ipykernel 6.17.",
        "a widget may show once for each rank",
    ),
    *_each(
        "ipywidgets.widgets.widget_output:Output.__exit__",
        "It swallows every exception, even the one that stops a rank.",
        "",
    ),
    *_each(
        "tqdm.std:tqdm.moveto",
        "It goes down to a nested bar with a newline, which can't be told from a bar's end.",
        "",
    ),
    *_each(
        "google.colab._message:blocking_request send_request",
        "They need the page's sockets. A rank asks the extension's host for a secret instead.",
        "",
    ),
    # Debugging
    *_each(
        "debugpy:debug_this_thread trace_this_thread",
        "VS Code calls them, and they would start a debugger that nobody is attached to.",
        "",
    ),
    *_each(
        "pdb:Pdb set_trace",
        "pdb asks through the front, and stops only in the user's code.",
        "pdb can't be used",
    ),
    *_each(
        "sys:breakpointhook",
        "Importing debugpy puts a silent one there.",
        "breakpoint() does nothing",
    ),
    *_each(
        "torch.distributed:breakpoint",
        "Torch's own reads /dev/stdin, and gives every group a timeout.",
        "",
    ),
    *_each(
        "pydevd:start_client",
        "Connects debugpy over a socket pair, so that it opens no port.",
        "the visual debugger can't attach",
    ),
    *_each(
        "pydevd_file_utils:exists",
        "A cell's file is on the kernel's machine, and pydevd sets no breakpoint in one it lacks.",
        "breakpoints don't work on other hosts",
    ),
]
PATCHES = {patch.target: patch for patch in _ROWS}


def original(target: str) -> Any:
    """What the target is now, or None if it doesn't exist."""
    module, _, path = PATCHES[target].target.partition(":")
    try:
        return functools.reduce(getattr, path.split("."), importlib.import_module(module))
    except (ImportError, AttributeError):
        return None


def wrap(target: str, wrapper: Callable[[Any], Any], also_under: str = "") -> None:
    """Replaces the target with wrapper(original). An optional one that is missing is left out.

    Modules whose names start with `also_under`, and that have imported it, get the new one too.
    """
    if (real := original(target)) is None:
        if PATCHES[target].required:
            raise ImportError(f"{describe(PATCHES[target])} ddpkernel can't run with this version.")
        return
    module, _, path = target.partition(":")
    *owners, name = path.split(".")
    replacement = wrapper(real)
    setattr(functools.reduce(getattr, owners, sys.modules[module]), name, replacement)
    for other_name, other in list(sys.modules.items()) if also_under else ():
        if other_name.startswith(also_under) and vars(other).get(name) is real:
            setattr(other, name, replacement)


def replace(target: str, replacement: Any) -> None:
    wrap(target, lambda _: replacement)


class _ImportWatch:
    """A finder on sys.meta_path. It lets the others find a module, and patches that once run."""

    def __init__(self) -> None:
        self.waiting: dict[str, list[Callable[[], None]]] = {}

    def find_spec(self, name: str, *args: Any) -> Any:
        if name not in self.waiting:
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (finder.find_spec(name, *args) for finder in others)), None)
        if spec and isinstance(spec.loader, SourceFileLoader):  # so it is this module's own
            run = spec.loader.exec_module

            def run_then_patch(module: Any) -> None:
                run(module)
                for patch in self.waiting[name]:
                    patch()

            spec.loader.exec_module = run_then_patch  # type: ignore[method-assign]
        return spec


_import_watch = _ImportWatch()


def wrap_on_import(target: str, wrapper: Callable[[Any], Any]) -> None:
    # As `wrap`, but it leaves importing the module to the user.
    if (module := target.partition(":")[0]) in sys.modules:
        wrap(target, wrapper)
        return
    _import_watch.waiting.setdefault(module, []).append(lambda: wrap(target, wrapper))
    if _import_watch not in sys.meta_path:
        sys.meta_path.insert(0, _import_watch)


@contextlib.contextmanager
def for_a_while(target: str, wrapper: Callable[[Any], Any]) -> Iterator[None]:
    real = original(target)
    wrap(target, wrapper)
    try:
        yield
    finally:
        replace(target, real)


def missing(thorough: bool = True) -> list[Patch]:
    """The patches that can't be made, and would be missed. Only `thorough` imports a module."""
    loaded = (p for p in _ROWS if thorough or p.target.partition(":")[0] in sys.modules)
    return [patch for patch in loaded if patch.lost and original(patch.target) is None]


def describe(patch: Patch) -> str:
    return f"There is no {patch.target.replace(':', '.')}, so {patch.lost}."
