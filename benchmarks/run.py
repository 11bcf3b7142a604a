"""Runs the benchmarks. Usage: run.py [NAME...]"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import against_peers
import continuing
import failures
import looking
import saving
import scale
import steps
import stopping
import watching

if __name__ == "__main__":
    modules = (
        against_peers,
        steps,
        failures,
        stopping,
        saving,
        continuing,
        watching,
        looking,
        scale,
    )
    benchmarks = {run.__name__: run for module in modules for run in module.BENCHMARKS}
    if unknown := [name for name in sys.argv[1:] if name not in benchmarks]:
        sys.exit(f"There is no benchmark {unknown[0]}. Choose from {', '.join(benchmarks)}.")
    sys.stdout.reconfigure(line_buffering=True)
    for name in sys.argv[1:] or benchmarks:
        benchmarks[name]()
