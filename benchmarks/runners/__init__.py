"""The measured code, one module a library and workload.

A runner is a function that takes JSON arguments and returns a `Measurement`. Modules named
`memtape_*` run in memtape's environment, and the others in the peers'.
"""
