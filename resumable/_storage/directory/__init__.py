"""A run's directory, and the rule by which a checkpoint exists in it."""
