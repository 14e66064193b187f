"""Judges a drafter as a model by itself, which is fed what its target computed."""
