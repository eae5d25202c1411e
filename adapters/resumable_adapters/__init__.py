"""Adapters and bars for `resumable`. Each loads through an entry point, only when it is needed."""
