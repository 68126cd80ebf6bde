"""The policy as kernels on arrays, with no PyTorch in between.

The modules are traced, and the kernels read their weights where they lie. Each part is fused on its
own, so a user's encoder or head, or a module with a hook, is called as a module while the rest
stays fast.
"""
