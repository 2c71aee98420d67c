from hvrun.tensorflow.keras.callbacks import *
