"""Step 1: lists the ways to run, each with its plan. Nothing here opens a file."""
