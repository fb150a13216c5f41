"""Where a stream's text comes from: a local model, an upstream server, or a client."""
