"""What `forward` keeps from one call to the next: it becomes state, or is refused."""
