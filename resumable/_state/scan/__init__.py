"""The walk from the variables to all that they reach."""
