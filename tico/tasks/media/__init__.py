"""From what people have, such as a text or a photograph, to what a model takes."""
