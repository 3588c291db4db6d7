"""Computing what depends on no input, and moving constants into weights."""
