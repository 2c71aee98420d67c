from hvrun._launch.gpus import get_available_devices
