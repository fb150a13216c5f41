"""Training of the small files that GTA ships. Serving never imports this package."""
