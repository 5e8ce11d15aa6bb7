"""Places requests on workers, follows each to its end, and fails it over. HTTP is in `baton.api`."""
