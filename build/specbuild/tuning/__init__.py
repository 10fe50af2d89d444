"""`specserve tune`: what speculation will gain, found out before an engine is built."""
