"""Export of a surrogate to ONNX or TensorFlow's SavedModel."""
