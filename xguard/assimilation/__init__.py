"""Ensemble filters, which roll a prior forward under observations.

Everything here is a tensor of standardised anomalies. The notation is that of the Kalman filter: y
= A x + e with e ~ N(0, R), Q is the covariance of the prior's step, and P that of the forecast.
"""
