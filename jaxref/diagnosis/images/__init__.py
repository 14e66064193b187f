"""Judges the vision tower of a dump that has images, and gives the text model what the tower made."""
