"""The network interfaces. They only translate to and from the engine."""
