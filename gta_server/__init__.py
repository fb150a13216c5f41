"""GTA: a language model server that steers toxicity out of its output while it streams."""
