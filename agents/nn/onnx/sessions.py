"""Opens ONNX models in onnxruntime."""

import onnxruntime


def open_session(model: bytes) -> onnxruntime.InferenceSession:
    """On one thread of the CPU, so that results do not depend on the number of cores."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3  # errors only, or it warns of each optional input
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
