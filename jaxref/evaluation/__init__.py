"""Scoring text: reading it, cutting it into windows, and the metrics."""
