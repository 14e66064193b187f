"""What passes between a caller and jaxref: arrays, token ids, JSON, files that are written, and displays."""
