"""Between OpenAI's API and vLLM's: tools and schemas on the way in, and calls on the way out."""
