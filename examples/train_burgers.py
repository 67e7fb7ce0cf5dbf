"""The recipe of the shipped "burgers" model. Run it again after an interruption, and it resumes.

python examples/train_burgers.py xguard/shipped/burgers.safetensors
"""

import argparse

import xguard

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("output")
parser.add_argument("--checkpoint", default="burgers.checkpoint")
args = parser.parse_args()

record = xguard.datasets.burgers(frames=101, trajectories=800, seed=1000)
model = record.guard.fit(
    kind="diffusion",
    steps={"mean": 15_000, "joint": 20_000},  # a deterministic system leaves no residual
    periodic="x",
    symmetries=xguard.Reflection("x", odd="u"),
    history=1,  # one frame is the whole state
    architecture=xguard.Architecture(width=32, depth=3, window=9),
    seed=0,
    checkpoint=args.checkpoint,
)
model.save(args.output)
