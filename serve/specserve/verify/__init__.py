"""`specserve verify`: whether a live server keeps the promise that speculation changes only the speed."""
