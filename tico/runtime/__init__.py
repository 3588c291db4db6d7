"""Loading a model on a device, and calling it like the module that it came from."""
