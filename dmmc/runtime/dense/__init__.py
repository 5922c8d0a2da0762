"""The law of a dense chain, by matrix products in float64, and the launcher that feeds it to the kernels."""
