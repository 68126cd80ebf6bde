"""Dense and recurrent layers as kernels on arrays, with no PyTorch in between.

For a small model, PyTorch's cost per call outweighs the arithmetic. These are the kernels that the
modules call, on views of the same weights. Each part is fused on its own, so a user's encoder or
head, or a module with a hook, is called as a module while the rest stays fast. All of it is cheap
to build, and is built anew whenever the weights may have changed.
"""
