"""What partitioning costs: a trace of requests, replayed under each way of sharing."""
