"""Many requests on one cache: the pages, the scheduler that fills the batches, and the runner of the Programs."""
