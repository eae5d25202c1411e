"""Reads what earlier releases stored. See "Earlier formats" in docs/format.md."""
