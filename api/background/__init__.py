"""The API's work outside requests: the sweeper, webhooks and trackers."""
