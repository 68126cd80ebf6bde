"""One step of a policy as ONNX. Every export is checked against the policy."""
