"""What a model is handed and why, taken from a real first rollout."""
