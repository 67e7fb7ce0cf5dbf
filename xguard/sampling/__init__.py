"""Ways to roll a prior forward under observations. Arrays only, in standardised anomalies."""
