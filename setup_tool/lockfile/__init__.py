"""Reads and writes locks, and says what they pin."""
