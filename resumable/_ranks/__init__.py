"""Saving from several processes. A job of one process never loads this layer."""
