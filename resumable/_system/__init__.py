"""The process, its signals and streams, and what is installed."""
