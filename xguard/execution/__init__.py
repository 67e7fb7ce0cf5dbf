"""Run a sampler through dask: the plan of a run, its chunks, graph and tasks, and its files."""
