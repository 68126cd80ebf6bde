"""memtape memories inside stock RLlib."""
