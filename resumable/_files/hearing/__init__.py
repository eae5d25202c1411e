"""Hears what the program does to files, and records it."""
