"""Sessions of ONNX Runtime on the CPU."""

import onnxruntime


def create_session(model: bytes, thread_count: int) -> onnxruntime.InferenceSession:
    """Load the ONNX `model` on the CPU with `thread_count` threads, and telemetry disabled."""
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    options.log_severity_level = 3
    options.enable_mem_pattern = False  # It reserves a block for each input size, and is no faster.
    # Idle workers would otherwise spin on cores that torch needs.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
