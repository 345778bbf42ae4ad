"""What looplm is timed against: llama.cpp, eager PyTorch and transformers."""
