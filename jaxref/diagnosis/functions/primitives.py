"""JAX's primitives, by the kind of error that an engine makes in each."""

# They move, pick or negate their operands' values.
MOVES = frozenset({
    "broadcast_in_dim", "concatenate", "copy", "copy_p", "device_put", "dynamic_slice", "dynamic_update_slice",
    "gather", "name", "neg", "optimization_barrier", "pad", "reshape", "rev", "scatter", "select_n",
    "sharding_constraint", "slice", "split", "squeeze", "stack", "stop_gradient", "tile", "transpose", "unstack",
})  # fmt: skip
# They compare, count or round to whole numbers, which is exact too.
EXACT = MOVES | {
    "abs", "and", "argmax", "argmin", "ceil", "clamp", "clz", "cummax", "cummin", "empty", "empty2", "eq", "eq_to",
    "floor", "ge", "gt", "iota", "is_finite", "le", "le_to", "lt", "lt_to", "max", "min", "ne", "not", "or",
    "population_count", "reduce_and", "reduce_max", "reduce_min", "reduce_or", "reduce_window_max", "reduce_window_min",
    "reduce_xor", "rem", "round", "scatter-max", "scatter-min", "select_and_gather_add", "shift_left",
    "shift_right_arithmetic", "shift_right_logical", "sign", "sort", "top_k", "xor",
}  # fmt: skip
ADDITIONS = frozenset({"add", "add_any", "sub"})
SCALINGS = frozenset({"mul", "div"})
# Correctly rounded.
ARITHMETIC = ADDITIONS | SCALINGS | {"integer_pow", "sqrt", "square"}
# Their argument is scaled by log2(e), and rounded, on its way to the hardware's exp2.
EXPONENTIALS = frozenset({"exp", "expm1", "logistic"})
# They err by as much where their value is near zero as where it is near one.
BOUNDED = frozenset({"cos", "erf", "erfc", "sin", "tanh"})
# Approximated to a few units of float32.
FUNCTIONS = EXPONENTIALS | BOUNDED | {
    "acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "cbrt", "cosh", "cumlogsumexp", "cumprod", "digamma",
    "erf_inv", "exp2", "lgamma", "log", "log1p", "pow", "reduce_prod", "rsqrt", "sinh", "tan",
}  # fmt: skip
SUMS = frozenset({"cumsum", "reduce_sum", "reduce_window_sum", "scatter-add", "select_and_scatter_add"})
PRODUCTS = frozenset({"conv_general_dilated", "dot_general", "triangular_solve"})
CASTS = frozenset({"convert_element_type"})
KNOWN = EXACT | ARITHMETIC | FUNCTIONS | SUMS | PRODUCTS | CASTS

# They only wrap a program, which is in this parameter.
CALLS = {
    "checkpoint": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "jit": "jaxpr",
    "remat2": "jaxpr",
}
