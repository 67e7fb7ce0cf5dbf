"""How long single members of the shipped "ks" model follow the truth, and how fast they come.

python examples/benchmarks/ks_skill.py
python examples/benchmarks/ks_skill.py --method guard --trajectories 16 --members 1
"""

import argparse
import time

import numpy as np

import xguard

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--method")
parser.add_argument("--trajectories", type=int, default=64)
parser.add_argument("--members", type=int, default=4)
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()

data = xguard.datasets.ks(8 + 640, trajectories=args.trajectories, seed=args.seed).u
start, truth, model = data[:, :8], data[:, 8:], xguard.load("ks")

forecast = start.guard.forecast  # naming it loads the sampler, before the clock starts
began = time.perf_counter()
ensemble = forecast(640, model=model, method=args.method, members=args.members, seed=args.seed)
print(f"sampling: {time.perf_counter() - began:.1f} s")

persistence = truth.copy(data=np.broadcast_to(start[:, -1:], truth.shape))
for name, sample in (
    ("members", ensemble),
    ("persistence", persistence.expand_dims("realization")),
):
    lasting = xguard.metrics.high_correlation_time(sample, truth).mean("realization")
    error = lasting.std() / np.sqrt(max(1, args.trajectories - 1))
    print(f"high-correlation time of {name}: {lasting.mean():.1f} ± {error:.1f}")

if args.members > 1:
    error = xguard.metrics.mse(ensemble.mean("realization"), truth)
    variance = ensemble.var("realization", ddof=1).mean("x") * (1 + 1 / args.members)
    for frame in (100, 300, 600):
        ratio = np.sqrt(variance / error).isel(time=frame).median()
        print(f"median spread/error at frame {frame}: {ratio:.2f}")
