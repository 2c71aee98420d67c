from hvrun.torch import SyncBatchNorm
