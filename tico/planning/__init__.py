"""`tt-export plan`: whether a model fits a card and how fast it would run, from its shapes alone."""
