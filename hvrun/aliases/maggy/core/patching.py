from hvrun._maggy.loaders import MaggyDataLoader, MaggyPetastormDataLoader
