"""Running samplers through dask: the graph, its chunks, devices and progress."""
