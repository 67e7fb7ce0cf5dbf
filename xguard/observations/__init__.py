"""From the user's sources to one table of observations, and from that to each step's likelihood.

`ingest` makes the table, whose columns `table.SCHEMA` declares. `preprocessing` takes it through
quality control and the estimates of bias and error, and `feedback` reports what became of it.
"""
