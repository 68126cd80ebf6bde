"""One step of a policy as ONNX.

A memory's `forward` finds its rows with NumPy, which cannot be traced. So each has a second form
here, in tensors alone, that uses the same layers. Every export is checked against the first.
"""
