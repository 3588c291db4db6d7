"""Rules for operators that move elements without computing on them."""
