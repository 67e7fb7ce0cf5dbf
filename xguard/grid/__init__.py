"""Between labelled datasets and plain arrays: axes, grids, time, units and output metadata."""
