"""The kernels that are faster than those of `tico.kernels`, with the rewrites that prepare a Graph for them."""
