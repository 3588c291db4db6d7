"""The cost model: how long a card is expected to take for a Program. docs/cost.md has its method and its errors.

`launches` turns a call into launches. `streams` and `products` count the work of a launch, and `rates` prices it.
"""
