"""What this machine has, and which backends that allows."""
