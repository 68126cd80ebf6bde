"""How well memtape learns, beside published scores. It writes docs/results.md."""
