"""The `memtape` command.

Each command is a module with `add_arguments(parser)` and `run(args)`, whose docstring is its help.
It imports PyTorch only inside `run`, so that help and mistakes are answered at once.
"""
