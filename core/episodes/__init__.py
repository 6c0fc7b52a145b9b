"""Multi-turn RL: episodes in which the model takes turns with an environment."""
