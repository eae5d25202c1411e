"""Gives save points to a program that does not mention the library: `resumable run`, and `@checkpointed` alone."""
