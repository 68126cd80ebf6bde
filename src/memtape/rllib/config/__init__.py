"""From RLlib configurations to memtape settings."""
