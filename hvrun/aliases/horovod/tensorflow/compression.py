from hvrun._engine.compression import Compressor, NoneCompressor
from hvrun.tensorflow._compression import Compression, FP16Compressor
