"""`baton check-gpu`: checks and times a card with random weights. Only its child processes load torch."""
