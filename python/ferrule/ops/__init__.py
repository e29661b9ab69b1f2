"""One file for each family of ops, with their wrappers, their fakes and their fallbacks in plain PyTorch."""
