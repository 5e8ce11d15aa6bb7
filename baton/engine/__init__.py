"""What both phases run: block pool, scheduler, grammars, and the step that ties them to a model."""
