"""Builds the image from locked packages alone, with tools that are locked too."""
