"""Language models that run on a vLLM or llama.cpp server."""
