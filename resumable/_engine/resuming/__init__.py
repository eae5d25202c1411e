"""Which checkpoint to go on from, and the way back into its loops."""
