"""From the user's sources to one table, and from that to the sparse operator A."""
