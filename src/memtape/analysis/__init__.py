"""Looking at runs: explanations, plots and comparisons."""
