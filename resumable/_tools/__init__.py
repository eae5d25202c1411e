"""The command line and the drill."""
