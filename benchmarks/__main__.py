"""Run the benchmarks named on the command line, or all. Each is a `bench_<name>.py` with a `run()`."""

import compileall
import importlib
import os
import sys
from pathlib import Path

# Spare BLAS threads make the ratios swing tenfold, so both sides get one. Child processes inherit this.
for variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
    os.environ[variable] = "1"

# An installed package has its bytecode, as the peers do. An editable one may not.
compileall.compile_dir(Path(__file__).parents[1] / "src", quiet=1)

available = sorted(path.stem.removeprefix("bench_") for path in Path(__file__).parent.glob("bench_*.py"))
if unknown := set(sys.argv[1:]) - set(available):
    sys.exit(f"No benchmark named {', '.join(sorted(unknown))}. Choose from: {', '.join(available)}.")
for name in sys.argv[1:] or available:
    print(f"\n== {name}", flush=True)
    importlib.import_module(f"benchmarks.bench_{name}").run()
