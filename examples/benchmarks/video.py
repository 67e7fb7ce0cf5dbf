"""Video of colliding shapes, by an interpolant in a latent space: 2 frames given, 14 generated.

python examples/benchmarks/video.py --figure video.png
python examples/benchmarks/video.py --points 256 --clips 60 --minutes 3 --tests 4 --members 2 \\
    --analysed 0 [--no-latent]
"""

import argparse
import resource
import time

import numpy as np
import torch
import xarray as xr
from matplotlib.figure import Figure

import xguard

GIVEN, SHOWN, CODES = 2, [0, 3, 6, 13], 16  # CODES along a side
OBSERVED, NOISE = 40, 0.05  # pixels a frame

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--points", type=int, default=64)
parser.add_argument("--clips", type=int, default=1000, help="of 16 frames, to train on")
parser.add_argument("--minutes", type=float, default=15)
parser.add_argument("--latent", action=argparse.BooleanOptionalAction, default=True)
parser.add_argument("--tests", type=int, default=16, help="clips")
parser.add_argument("--analysed", type=int, default=4, help="of those, to observe as well")
parser.add_argument("--members", type=int, default=8)
parser.add_argument("--checkpoint")
parser.add_argument("--figure")
args = parser.parse_args()

model = xguard.datasets.shapes(trajectories=args.clips, points=args.points, seed=1).guard.fit(
    "interpolant",
    latent=args.latent and xguard.Latent(factor=args.points // CODES),
    periodic=["y", "x"],
    history=GIVEN,
    minutes=args.minutes,
    seed=0,
    checkpoint=args.checkpoint,
)
for name, stage in model.training["stages"].items():
    print(f"== {name}: {1000 * stage['seconds'] / max(stage['steps'], 1):.0f} ms a step")

video = xguard.datasets.shapes(trajectories=args.tests, points=args.points, seed=2).brightness
given, truth = video[:, :GIVEN], video[:, GIVEN:]
options = {"model": model, "members": args.members, "seed": 0}
began = time.perf_counter()
forecast = given.guard.forecast(truth.sizes["time"], **options)
frames = forecast[..., 0, 0].size
print(f"== forecast: {1000 * (time.perf_counter() - began) / frames:.1f} ms a member and frame")
print(f"== peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.1f} GB")

rng = np.random.default_rng(0)
seen = rng.random(truth.shape) < OBSERVED / args.points**2
obs = (truth + NOISE * rng.standard_normal(truth.shape)).where(seen)


def reconstructed(frames: xr.DataArray) -> xr.DataArray:
    prior, phase = model.prior, torch.zeros(1, 2)
    states = torch.tensor(frames.values).flatten(0, 1).flatten(1)
    codes = prior.codec.encode(prior.climatology.encode(states, phase), phase)
    values = prior.climatology.decode(prior.codec.decode(codes, phase), phase)
    return frames.copy(data=values.numpy().reshape(frames.shape))


rows = {
    "one member": forecast,
    "mean": forecast.mean("realization"),
    "persistence": given[:, -1].drop_vars("time"),
    "plain grey": given.mean(),
} | ({"autoencoder": reconstructed(truth)} if args.latent else {})
squares = {name: (values - truth) ** 2 for name, values in rows.items()}
squares["spread"] = forecast.var("realization", ddof=1)
if args.analysed:
    few, began = slice(args.analysed), time.perf_counter()
    analysis = given[few].guard.assimilate(obs[few], error=NOISE, **options)
    print(f"== analysis: {(time.perf_counter() - began) / analysis[..., 0, 0].size:.2f} s likewise")
    squares["mean, in the observed clips"] = squares["mean"][few]
    squares["  with the observations"] = (analysis.mean("realization") - truth) ** 2
    squares["  its spread"] = analysis.var("realization", ddof=1)
print(f"== {'RMSE at frame':<26}", *(f"{frame + 1:6}" for frame in SHOWN))
for name, values in squares.items():
    by_frame = values.mean(set(values.dims) - {"time"}).values[SHOWN] ** 0.5
    print(f"== {name:<26}", *(f"{value:6.3f}" for value in by_frame))

if args.figure:
    strips = [strip[clip, 1::2] for clip in range(3) for strip in (truth, forecast[0])]
    figure = Figure(figsize=(9, 8), layout="constrained")
    for row, (axis, strip) in enumerate(zip(figure.subplots(len(strips)), strips, strict=True)):
        axis.imshow(np.hstack(strip.values), cmap="gray", vmin=0, vmax=1)
        axis.set(xticks=[], yticks=[], ylabel=("true", "generated")[row % 2])
    figure.suptitle("Frames 2, 4, … 14 after the two that were given")
    figure.savefig(args.figure, dpi=80)
