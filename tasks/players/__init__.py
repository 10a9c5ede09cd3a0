"""Policies that are only played: snapshots, controllers and ONNX files."""
