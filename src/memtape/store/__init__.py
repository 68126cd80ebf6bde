"""What is kept on disk: checkpoints, the run folder and metrics."""
