"""A job as its processes see it: its plan, its folders and its models."""
