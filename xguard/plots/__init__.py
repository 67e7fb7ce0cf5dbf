"""Pictures of ensembles, their scores, their observations and their training."""
