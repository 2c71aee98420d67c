from hvrun.torch.elastic.state import *
