"""The layers. They know features, never a family's name, and do no I/O."""
