"""Rules for operators that work on each element alone."""
