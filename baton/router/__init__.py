"""The OpenAI server: it turns HTTP requests into work for the workers, and their tokens into answers."""
