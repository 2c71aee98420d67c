from hvrun.tensorflow.elastic import *
