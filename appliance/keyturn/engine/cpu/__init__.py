"""What vLLM's CUDA wheel needs to run its own scheduler and model runner without a GPU."""
