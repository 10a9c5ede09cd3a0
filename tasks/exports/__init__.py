"""Exports policies as ONNX models and episodes as Minari datasets, for use without Rollyard."""
