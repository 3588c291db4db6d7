"""Private machinery that the passes share with export and verification: editing a program, and running passes."""
