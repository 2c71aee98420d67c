from hvrun.torch import DistributedOptimizer
