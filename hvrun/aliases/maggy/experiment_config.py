from hvrun._maggy.config import SplitConfig as TorchDistributedConfig
