"""llama.cpp: installing it, and running its converter and its programs."""
