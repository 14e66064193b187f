"""`selftest`: whether this device computes what the host's CPU does."""
