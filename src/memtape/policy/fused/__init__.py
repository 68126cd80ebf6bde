"""A policy of dense and recurrent layers, run as kernels on arrays with no PyTorch in between.

For a small model, PyTorch's cost per call outweighs the arithmetic. These are the kernels that the
policy's own modules call, on views of the same weights.
"""
