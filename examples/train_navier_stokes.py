"""The recipe of the shipped "navier-stokes" model. Run it again after an interruption to resume.

python examples/train_navier_stokes.py xguard/shipped/navier-stokes.safetensors

On a GPU, try --points 128 --trajectories 400 --width 96 --depth 8 --scale 5.
"""

import argparse

import xguard

STEPS = {
    "interpolant": {"mean": 16_000, "drift": 24_000},
    "diffusion": {"mean": 16_000, "residual": 40_000},  # its smaller network takes as long
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("output")
parser.add_argument("--checkpoint", default="navier-stokes.checkpoint")
parser.add_argument("--kind", default="interpolant", choices=list(STEPS))
parser.add_argument("--points", type=int, default=32)
parser.add_argument("--trajectories", type=int, default=64)
parser.add_argument("--width", type=int, default=32)
parser.add_argument("--depth", type=int, default=4)
parser.add_argument("--network", default="gated", choices=["gated", "unet"])
parser.add_argument("--scale", type=int, default=1, help="multiplies the steps")
args = parser.parse_args()

record = xguard.datasets.navier_stokes(
    frames=500, trajectories=args.trajectories, points=args.points, seed=1
)
model = record.guard.fit(
    kind=args.kind,
    steps={name: args.scale * count for name, count in STEPS[args.kind].items()},
    periodic=["y", "x"],
    history=1,
    architecture=xguard.Architecture(width=args.width, depth=args.depth, network=args.network),
    seed=0,
    checkpoint=args.checkpoint,
)
model.save(args.output)
