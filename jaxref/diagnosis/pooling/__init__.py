"""Judges many sequences together, and those of which little is known: one log-probability a token, or none."""
