"""Reads locks, and says what they pin."""
