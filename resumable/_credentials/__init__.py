"""What counts as a credential, which ones a run knows, and how to keep them out of a text."""
