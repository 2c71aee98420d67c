from hvrun.keras.callbacks import *
