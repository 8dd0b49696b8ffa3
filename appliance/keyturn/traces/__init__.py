"""The bill's files: traces in, tables and plots out."""
