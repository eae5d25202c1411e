"""From a record to files, off the training thread."""
