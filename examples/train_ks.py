"""The recipe of the shipped "ks" model. Run it again after an interruption, and it resumes.

python examples/train_ks.py xguard/shipped/ks.safetensors
"""

import argparse

import xguard

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("output")
parser.add_argument("--steps", type=int, default=100_000)
parser.add_argument("--checkpoint", default="ks.checkpoint")
args = parser.parse_args()

record = xguard.datasets.ks(frames=140, trajectories=1024, seed=1000)
model = record.guard.fit(
    kind="diffusion",
    steps=args.steps,
    periodic="x",
    history=1,  # one frame is the whole state
    architecture=xguard.Architecture(width=48, depth=3, window=9),
    seed=0,
    checkpoint=args.checkpoint,
)
model.save(args.output)
