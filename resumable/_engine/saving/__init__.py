"""When to save, and making a checkpoint or a past."""
