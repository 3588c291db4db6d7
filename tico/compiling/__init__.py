"""`torch.compile(module, backend="tico")`: running a model on a device with no file in between."""
