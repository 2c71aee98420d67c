from horovod.tensorflow import compression, functions, mpi_ops, sync_batch_norm, util
from hvrun.tensorflow import *
