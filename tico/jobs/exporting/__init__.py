"""`tt-export MODEL -o FILE`, for each task, and the checks that follow it."""
