"""The VM image as an operator handles it: packing its disks, measuring it and booting it."""
