"""`check`: whether an engine's dump differs from float64 by rounding alone, and if not, where and why."""
