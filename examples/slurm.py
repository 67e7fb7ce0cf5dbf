"""A forecast on a SLURM cluster, with one worker for each GPU. Run it again to resume.

python examples/slurm.py ensemble.zarr --queue gpu --jobs 4 --gpus 4
python examples/slurm.py ensemble.zarr --queue cpu --jobs 4 --dry-run

The store must be in a folder that all nodes can reach. With --gpus, the nodes need dask-cuda.
"""

import argparse

from dask.utils import parse_bytes
from dask_jobqueue import SLURMCluster
from distributed import Client

import xguard

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("store")
parser.add_argument("--queue")
parser.add_argument("--jobs", type=int, default=2)
parser.add_argument("--gpus", type=int, default=0, help="in each job")
parser.add_argument("--cores", type=int, default=8, help="in each job")
parser.add_argument("--memory", default="32GB", help="of each job")
parser.add_argument("--walltime", default="01:00:00")
parser.add_argument("--interface", help="that the nodes reach this machine by, such as ib0")
parser.add_argument("--members", type=int, default=256)
parser.add_argument("--lead", type=int, default=640)
parser.add_argument("--dry-run", action="store_true", help="only print a job's script")
args = parser.parse_args()

# Each core gets a worker of one thread.
options = {"cores": args.cores, "processes": args.cores, "memory": args.memory}
if args.gpus:  # dask-cuda starts a worker for each card, and gives each the limit that it is told.
    options = {
        "memory": parse_bytes(args.memory) // args.gpus,
        "job_mem": f"{parse_bytes(args.memory) // 2**20}M",
        "cores": 1,
        "processes": 1,
        "job_cpu": args.cores,
        "worker_command": "dask cuda worker",
        "job_extra_directives": [f"--gres=gpu:{args.gpus}"],
    }
cluster = SLURMCluster(
    queue=args.queue,
    walltime=args.walltime,
    interface=args.interface,
    scheduler_options={"dashboard_address": None},
    **options,
)
with cluster:
    if args.dry_run:
        print(cluster.job_script())
        raise SystemExit
    cluster.scale(jobs=args.jobs)
    with Client(cluster) as client:
        client.wait_for_workers(args.jobs * (args.gpus or args.cores))  # to divide the work by
        start = xguard.datasets.ks()
        ensemble = start.guard.forecast(args.lead, members=args.members, store=args.store)
        print(f"Spread at the end: {float(ensemble.u[:, -1].std('realization').mean()):.2g}")
