"""One file for each kind of layer. Layers know features, never a family's name, and do no I/O."""
