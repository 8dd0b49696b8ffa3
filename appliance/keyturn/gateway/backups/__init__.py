"""Backing up and restoring while the appliance serves."""
