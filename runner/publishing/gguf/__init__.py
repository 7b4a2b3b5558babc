"""GGUF files for llama.cpp and Ollama, and the check that they answer as the trained model does."""
