"""Outside witnesses for what we believe about ttnn: a row for each function, in the file of its family."""
