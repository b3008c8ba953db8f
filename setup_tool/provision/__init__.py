"""The flow (survey, decide, stage, swap, test, keep or undo, record) and the commands that are built on it."""
