"""What `check_loaders.py` is made of."""
