"""Images: from a file's bytes to the tensors and tokens that the model's own processor gives."""
