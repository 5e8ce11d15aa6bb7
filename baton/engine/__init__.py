"""What both phases run: the scheduler, each request's state, the sampler and the drafters."""
