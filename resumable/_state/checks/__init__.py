"""What a save would lose, and whether a restore has worked."""
