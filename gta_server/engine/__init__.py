"""The engine: one loop that proposes, gates, repairs and releases text for all streams."""
