"""What the parts of the engine share: the open loops, and the protocols through which it reaches all else."""
