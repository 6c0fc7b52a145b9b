"""The Modelfile with which Ollama runs a GGUF export."""
