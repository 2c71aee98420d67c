from hvrun._maggy.config import DatasetConfig as TorchDistributedConfig
