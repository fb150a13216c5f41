"""Model loading, the lean forward pass and its fast linear layers."""
