"""Generated from proto/gta/v1 by `make stubs`."""
