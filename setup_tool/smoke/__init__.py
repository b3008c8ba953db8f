"""Runs the smoke test in a child, and names the cause when it fails."""
