"""Python that needs only ttnn and torch: a whole Program as a script, and single calls as reproducers."""
