from hvrun.tensorflow import *
