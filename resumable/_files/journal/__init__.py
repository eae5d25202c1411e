"""What is written down about files, and kept of them."""
