"""The libraries that have the training loop inside them. No module here imports one."""
