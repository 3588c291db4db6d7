"""What the command line names: model files, Hugging Face models, checkpoints, input specifications and tensor files."""
