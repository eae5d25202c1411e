"""Values to trees of JSON and arrays, and back."""
