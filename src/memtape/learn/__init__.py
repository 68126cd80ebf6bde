"""What learners share, and a file or a folder for each learner."""
