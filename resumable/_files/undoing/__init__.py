"""Takes files back to a mark in the journal."""
