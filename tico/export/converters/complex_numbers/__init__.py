"""Complex numbers. A Graph has none, so each complex tensor is converted to two real ones."""
