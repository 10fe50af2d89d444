"""`specserve verify`: checks on a running server that speculation changes only the speed."""
