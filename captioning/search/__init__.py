"""Searches over a step function, for any decoder."""
