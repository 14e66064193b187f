"""Finds the one scale or setting along whose effect an engine's error leans, even where it is smaller than rounding."""
