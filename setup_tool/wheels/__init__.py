"""Finds, downloads, caches and unpacks wheels."""
