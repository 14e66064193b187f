"""Floors, which are the errors of rounding alone, and the tests that hold an error against one."""
