"""Maggy's names for distributed PyTorch training on hvrun."""
