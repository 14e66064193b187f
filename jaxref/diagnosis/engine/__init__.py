"""The simulated engine: the model, with a real engine's rounding errors or with a fault."""
