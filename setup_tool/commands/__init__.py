"""The commands besides the installer and `tune`, one module each. Each returns a document, and none prints."""
