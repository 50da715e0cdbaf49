"""Text that the model writes, and what scores it."""
