"""Reads and edits a model's graph with `onnx`. It runs in a child that has only the packages of graph.lock.txt."""
