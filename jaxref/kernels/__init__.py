"""The heavy cores. Each has a plain form, to read, and a fast one, which tests hold equal to it."""
