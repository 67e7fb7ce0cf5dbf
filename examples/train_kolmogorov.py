"""The recipe of the shipped "kolmogorov" model. Run it again after an interruption to resume.

python examples/train_kolmogorov.py xguard/shipped/kolmogorov.safetensors
"""

import argparse

import xguard

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("output")
parser.add_argument("--checkpoint", default="kolmogorov.checkpoint")
args = parser.parse_args()

record = xguard.datasets.kolmogorov(frames=300, trajectories=16, seed=1000)
model = record.guard.fit(
    steps={"mean": 6000, "residual": 400},
    periodic=["y", "x"],
    architecture=xguard.Architecture(width=16),
    seed=0,
    checkpoint=args.checkpoint,
)
model.save(args.output)
