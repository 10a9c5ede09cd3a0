"""Policies as ONNX graphs. Only `contract` can be imported without the onnx extra."""
