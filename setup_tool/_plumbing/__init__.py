"""Child processes, threads, files and redaction. No policy lives here, and only the standard library is used."""
