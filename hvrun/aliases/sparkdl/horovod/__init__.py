from hvrun import log_to_driver
