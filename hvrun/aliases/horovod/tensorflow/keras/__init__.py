from hvrun.tensorflow.keras import *
