"""Drives the pure blocks over a whole model, resident or streamed."""
