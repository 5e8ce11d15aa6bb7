"""`baton eval` and `baton bench`: HTTP clients of any OpenAI-compatible server."""
