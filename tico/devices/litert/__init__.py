"""`device="litert"`: the file's builtins on Google's LiteRT."""
