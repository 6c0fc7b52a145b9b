"""OpenAI's fine-tuning API, as a translation onto ordinary jobs."""
