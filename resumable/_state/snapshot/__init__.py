"""Nodes to records, and back."""
