"""Sources that a resume has to read again from their start: their draws, their inputs, and hashes of their items."""
