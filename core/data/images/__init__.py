"""Images in the data: decoding them, storing them for a job, and turning them into tokens."""
