"""`%%ddp profile` on a rank."""

import json
import tempfile
import time
from pathlib import Path
from typing import Any

import msgspec
import torch

from ddpkernel.protocol.insights import Profile
from ddpkernel.protocol.traces import TraceEvent, summarise

_IDS_A_RANK = 1 << 32
_PROCESSES_A_RANK = 100


class Profiler:
    # It starts before the cell is sent, so a rank that is slow to start it is no straggler.

    def __init__(self, rank: int, device: torch.device) -> None:
        self._rank, self._device = rank, device
        self._profile: Any = None
        self._start_ns = self._end_ns = 0

    def start(self) -> None:
        if self._profile is not None:  # the last one was interrupted
            self._profile.stop()
        kinds = torch.profiler.ProfilerActivity
        activities = [kinds.CPU, kinds.CUDA] if self._device.type == "cuda" else [kinds.CPU]
        self._profile = torch.profiler.profile(activities=activities, record_shapes=True)
        self._profile.start()
        self._start_ns = self._end_ns = 0

    def note_time(self) -> None:
        # At the start and end of each part of the cell.
        self._end_ns = time.time_ns()
        self._start_ns = self._start_ns or self._end_ns

    def stop(self, origin_ns: int) -> tuple[Profile, bytes]:
        """The summary, and this rank's events as items of a JSON array."""
        profile, self._profile = self._profile, None
        profile.stop()
        with tempfile.TemporaryDirectory() as directory:
            profile.export_chrome_trace(str(path := Path(directory, "trace.json")))
            trace = json.loads(path.read_text(errors="replace"), strict=False)
        shift = (trace.get("baseTimeNanoseconds", 0) - origin_ns) / 1000
        events = self._relabel(trace["traceEvents"], shift)
        start, end = ((ns - origin_ns) / 1e9 for ns in (self._start_ns, self._end_ns))
        data = json.dumps(events)[1:-1].encode()
        blind = self._device.type != "cpu" and not any(e.get("cat") == "kernel" for e in events)
        summary = summarise(events, start, end)
        return msgspec.structs.replace(summary, trace_bytes=len(data), blind=blind), data

    def _relabel(self, events: list[TraceEvent], shift: float) -> list[TraceEvent]:
        """Onto the shared clock, with ids that no other rank uses."""
        busy = {e["pid"] for e in events if e["ph"] == "X" and isinstance(e["pid"], int)}
        first = (self._rank + 1) * _PROCESSES_A_RANK
        # The process itself comes first: the GPUs' numbers are small.
        pids = {pid: first + at for at, pid in enumerate(sorted(busy, reverse=True))}
        kept = [e for e in events if e["pid"] in pids and not e["name"].startswith("process_")]
        for event in kept:
            event.update(pid=pids[event["pid"]], ts=round(event["ts"] + shift, 3))
            if isinstance(event.get("id"), int):
                event["id"] += self._rank * _IDS_A_RANK
        for pid in pids.values() or [first]:
            name = f"rank {self._rank}" + ("" if pid == first else " GPU")
            kept.append({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}})
        return kept
