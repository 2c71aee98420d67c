from hvrun.tensorflow.keras.elastic import *
