"""memtape beside its peers. `python -m benchmarks` measures them and writes the report."""
