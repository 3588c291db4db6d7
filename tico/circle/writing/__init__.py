"""From a Model to a file."""
