"""`smalti check` and `smalti bench`, which set the library beside PyTorch."""
