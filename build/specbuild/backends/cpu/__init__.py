"""The `cpu` backend's engines: written straight from safetensors files."""
