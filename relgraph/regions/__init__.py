"""Photo to boxes and features."""
