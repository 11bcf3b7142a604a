"""Builds the simulator into the environment whose Python runs this, for the CUDA torch there."""

import re
import subprocess
import sys
import sysconfig
from pathlib import Path

HERE = Path(__file__).parent
SITE = Path(sysconfig.get_path("purelib"))
OUT = Path(sys.prefix) / "gpusim"
HEADERS = [SITE / "nvidia/cu13/include", SITE / "nvidia/nccl/include", SITE / "torch/include"]

# Torch calls every `torch.backends` entry point at the end of its import.
ENTRY_POINT = f"""\
import ctypes
import os


def load():
    if "SIM_DIR" in os.environ:
        ctypes.CDLL({str(OUT / "operators.so")!r}).gpusim_replace_operators()
"""
NVIDIA_SMI = """\
#!/bin/sh
for i in $(seq 0 $((${SIM_GPUS:-2} - 1))); do
  printf 'GPU %d: Simulated GPU (UUID: GPU-00000000-0000-0000-0000-%012x)\\n' "$i" "$i"
done
"""


def driver_stubs():
    """Torch's loader needs every symbol of the driver that it names to exist."""
    loader = SITE / "torch/lib/libcaffe2_nvrtc.so"
    listing = subprocess.check_output(["nm", "--dynamic", "--undefined-only", loader], text=True)
    not_supported = 801
    return "".join(
        f'extern "C" __attribute__((weak)) int {name}() {{ return {not_supported}; }}\n'
        for name in re.findall(r"\bcu[A-Z]\w+", listing)
    )


def compile_library(name, *arguments):
    includes = [f"-isystem{folder}" for folder in HEADERS]
    command = ["g++", "-std=c++20", "-fPIC", "-shared", *includes, *arguments, "-o", OUT / name]
    subprocess.run(command, check=True)


def main():
    (OUT / "bin").mkdir(parents=True, exist_ok=True)
    (OUT / "driver.cpp").write_text(driver_stubs())
    sources = [HERE / "device.cpp", HERE / "runtime.cpp", HERE / "nccl.cpp", OUT / "driver.cpp"]
    compile_library("libcuda.so.1", "-O2", *sources, "-Wl,-soname,libcuda.so.1")
    torch = [f"-L{SITE}/torch/lib", "-ltorch_cpu", "-lc10", "-lc10_cuda"]
    compile_library("operators.so", "-O1", HERE / "operators.cpp", *torch, OUT / "libcuda.so.1")

    (OUT / "bin/nvidia-smi").write_text(NVIDIA_SMI)
    (OUT / "bin/nvidia-smi").chmod(0o755)
    (SITE / "gpusim_loader.py").write_text(ENTRY_POINT)
    metadata = SITE / "gpusim_loader-0.dist-info"
    metadata.mkdir(exist_ok=True)
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: gpusim-loader\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text("[torch.backends]\ngpusim = gpusim_loader:load\n")


if __name__ == "__main__":
    main()
