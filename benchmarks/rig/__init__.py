"""The parts of compare.py. Those that run in ranks must also work on Horovod's Python 3.9."""
