"""From a module to the kernels: record a graph, guard what it read, and lower it."""
