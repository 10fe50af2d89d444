"""`specserve doctor`: what this machine has, and which backends that allows."""
