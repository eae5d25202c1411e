"""The built-in adapters, for Python's own types and NumPy."""
