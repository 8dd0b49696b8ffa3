"""What a sharing policy costs in hits and memory, from a replayed trace."""
