"""One file for each kind of drafter, which turns its settings into a `Drafter`."""
