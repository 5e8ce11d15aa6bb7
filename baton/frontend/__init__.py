"""What the router and the Python API share: from parameters to a request, and from its tokens to text."""
