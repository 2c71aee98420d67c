from hvrun.keras.callbacks import LogCallback
