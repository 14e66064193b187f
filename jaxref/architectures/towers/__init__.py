"""One file for each family of vision tower. Each has a `TOWER`."""
