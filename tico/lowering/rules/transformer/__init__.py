"""Rules for attention, its caches, and mixtures of experts."""
