"""Tunery's command line. It starts the service and calls its API, and imports none of its code."""
