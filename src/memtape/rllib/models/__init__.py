"""RLlib models as memtape memories."""
