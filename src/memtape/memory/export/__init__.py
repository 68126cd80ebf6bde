"""One step of a memory in tensors alone, for ONNX."""
