"""Gates score text. They see strings alone, never the language model's tokens."""
