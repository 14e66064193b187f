"""From files and records to windows of a model's tokens."""
