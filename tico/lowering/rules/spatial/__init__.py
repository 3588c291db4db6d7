"""Rules for operators on images."""
