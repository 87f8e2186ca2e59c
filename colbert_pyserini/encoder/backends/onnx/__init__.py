"""The encoder in fp32, in ONNX Runtime."""
