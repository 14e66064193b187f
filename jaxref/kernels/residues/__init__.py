"""Float64 products made from int8 ones, for devices whose own float64 is slow or missing."""
