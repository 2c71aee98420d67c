from hvrun.torch.elastic import *
