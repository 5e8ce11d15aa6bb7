"""The HTTP server, with one adapter for each wire format."""
