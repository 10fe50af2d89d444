"""What the gateway does for any API: connections, request bodies and common headers."""
