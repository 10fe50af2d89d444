"""The `cpu` backend's engines: ONNX graphs written straight from safetensors files."""
