"""The Ray launcher: the same workers and router, as the deployments of one Ray Serve application."""

NO_HAPROXY = {"RAY_SERVE_ENABLE_HA_PROXY": "0"}  # Serve's HAProxy mode listens on every interface, whatever it is told
