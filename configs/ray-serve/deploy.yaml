# Ray Serve's own format, for `serve deploy`, or as the serveConfigV2 of a KubeRay RayService. See docs/deployment.md.
proxy_location: HeadOnly
http_options:
  host: 127.0.0.1  # to listen beyond loopback, set BATON_API_KEY on every node
  port: 8000
applications:
  - name: baton
    route_prefix: /
    import_path: baton:build_app
    args:  # the keys of a cluster's file, or `config:` with the path of such a file
      model: HuggingFaceTB/SmolLM2-135M-Instruct
      num_threads: 1
      context_servers:
        num_instances: 1
      generation_servers:
        num_instances: 1
