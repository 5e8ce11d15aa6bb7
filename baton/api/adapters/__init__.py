"""One file for each wire format. The server imports them all, and each registers its paths with `adapter.serves`."""
