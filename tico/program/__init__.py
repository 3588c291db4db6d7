"""The second IR: a Program of ttnn calls, with their declarations, its verifier, its cost and its Target."""
