"""From files to a `Checkpoint`."""
