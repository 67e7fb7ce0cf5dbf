"""Verification: pair an ensemble with a grid or with stations, and score the pairs."""
