"""What each ttnn function means, exactly, as a function of torch tensors."""
