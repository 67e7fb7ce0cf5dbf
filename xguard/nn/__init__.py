"""Neural networks, and the learned parts of a prior that are made of them."""
