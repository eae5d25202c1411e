"""What has changed since the loops began, and whether two values are the same."""
