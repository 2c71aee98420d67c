"""Horovod's elastic API for PyTorch."""

from hvrun._elastic.retry import run
from hvrun.torch.elastic.sampler import ElasticSampler
from hvrun.torch.elastic.state import TorchState
