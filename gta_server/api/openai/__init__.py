"""The OpenAI-style API under `/v1`."""
