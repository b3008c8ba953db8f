"""Locates an environment, reads what it holds, and changes it under a journal."""
