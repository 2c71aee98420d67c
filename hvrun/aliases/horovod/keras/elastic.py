from hvrun.keras.elastic import *
