"""Selecting calls: each node goes to its rules, which get its operands in the format and layout that they ask for."""
