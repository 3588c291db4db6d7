"""What runs a model: the interface of a device, the table of devices, and a package for each kind."""
