"""Running a Program on any Device: its steps, its weights and state, traces and timeouts."""
