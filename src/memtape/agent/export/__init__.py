"""One step of a policy as ONNX.

A memory's `forward` finds its rows with NumPy, which cannot be traced. So each built-in one has a
second form, `_export`, in tensors alone. Every export is checked against the first.
"""
