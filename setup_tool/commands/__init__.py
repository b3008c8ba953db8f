"""One module for each command. Each returns a document, and none prints."""
