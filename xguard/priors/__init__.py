"""Priors: Markov models of the state, and their file format. Nothing here knows a label.

A state is a flat vector of `variables * cells` values. Except in `Climatology`, states are
standardised anomalies, and zero outside the domain.
"""
