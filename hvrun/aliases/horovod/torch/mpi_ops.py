from hvrun.torch import *
