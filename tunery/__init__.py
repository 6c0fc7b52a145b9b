"""Tunery's command line. It starts the service's processes, and imports none of their code."""
