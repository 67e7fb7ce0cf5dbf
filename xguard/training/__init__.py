"""Fit a prior to a record: the training data, the losses, the optimiser and the calibration."""
