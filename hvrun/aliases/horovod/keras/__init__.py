from hvrun.keras import *
