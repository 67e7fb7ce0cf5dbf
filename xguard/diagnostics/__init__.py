"""Summaries of an ensemble."""
