"""Continues a prompt."""
