"""Checks each kernel on a dummy model, against the stock model or portable code."""
