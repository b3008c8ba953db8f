"""Resolves requirements to pins, for every platform and Python that a lock serves."""
