"""Checkpoints that survive kills, full disks and object stores."""
