"""The recipe of the shipped "ks" model. Run it again after an interruption, and it resumes.

python examples/train_ks.py xguard/shipped/ks.safetensors
"""

import argparse

import xguard

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("output")
parser.add_argument("--checkpoint", default="ks.checkpoint")
args = parser.parse_args()

record = xguard.datasets.ks(frames=140, trajectories=1024, seed=1000)
model = record.guard.fit(
    kind="diffusion",
    steps={"mean": 150_000, "joint": 60_000},  # a deterministic system leaves no residual
    periodic="x",
    symmetries=xguard.Reflection("x", odd="u"),
    history=1,  # one frame is the whole state
    architecture=xguard.Architecture(width=48, depth=4, window=9),
    seed=0,
    checkpoint=args.checkpoint,
)
model.save(args.output)
