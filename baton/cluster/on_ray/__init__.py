"""The Ray launcher: the same workers and router, as the deployments of one Ray Serve application."""
