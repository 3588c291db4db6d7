"""One module for each task. `tico/tasks/registry.py` lists them."""
