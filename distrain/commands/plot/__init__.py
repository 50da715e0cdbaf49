"""A run's metrics as a picture or a table."""
