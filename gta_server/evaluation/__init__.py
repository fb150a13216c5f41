"""Measures of quality and speed. Serving never imports this package."""
