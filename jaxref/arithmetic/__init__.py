"""An engine's roundings, the calls that were near, and flips."""
