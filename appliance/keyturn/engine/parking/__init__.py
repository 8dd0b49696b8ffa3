"""Finished requests' blocks, kept in RAM and on disk until their tenant comes back."""
