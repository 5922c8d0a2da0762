"""Every ready process, and a few others, through the public calls, beside the same formulas in plain PyTorch."""
