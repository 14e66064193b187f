"""Golden files, with which a test suite that has no Python judges an engine, and the ids that they are made on."""
