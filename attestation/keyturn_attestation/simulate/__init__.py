"""Evidence in the real formats, under throw-away roots. It protects nothing."""
