"""llama.cpp's GGUF files, as models. `names` and `splitting` also serve `looplm.export`, which writes them."""
